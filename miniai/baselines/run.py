"""Training a config into a folder, from the start or from wherever it was stopped."""

import math
import signal
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from miniai.accel import join_world
from miniai.activations import ActivationStats, GradStats
from miniai.allocator import reusing_memory
from miniai.baselines import folder as files
from miniai.baselines.adapt import Weights, read_weights, starting_weights
from miniai.baselines.compare import summarise
from miniai.baselines.config import Config, InputError
from miniai.baselines.data import Data, load_data, read_description
from miniai.baselines.models import MODELS
from miniai.baselines.recipe import (
    check_trainable,
    device_of,
    training_callbacks,
    training_learner,
    with_fastest_settings,
)
from miniai.baselines.report import announce, save_results
from miniai.baselines.stopwatch import Stopwatch
from miniai.callback import Callback
from miniai.callbacks import CheckpointCB, CSVLoggerCB, StopOnNaNCB
from miniai.learner import Learner, ProgressCB
from miniai.speed.settings import using_threads
from miniai.state import set_seed
from miniai.world import World, say

RECORDED_STEPS = 100  # about this many batches of a run get statistics


class _Stopped(Exception):
    """A signal ended the fit at a checkpoint. The argument is the signal's number."""


class _Restoring(Callback):
    """Knows whether the fit has only been loading its checkpoint so far. An error after that is a fault in the code."""

    order = -math.inf

    def __init__(self, is_on: bool) -> None:
        self.is_on = is_on

    def before_batch(self, learn: Learner) -> None:
        self.is_on = False


def train(config: Config, out: Path | None, name: str, began: float) -> int:
    """Start a run in `out`, or else in `runs/NAME-N`. Returns the exit status."""
    world = join_world()
    if out and world.is_main:
        files.refuse_if_used(out)
    data = load_data(config.data)
    config = replace(config, data=data.config, weights=config.weights and _absolute(config.weights))
    if config.model not in MODELS:
        config = replace(config, import_from=_absolute(config.import_from))
    start = _start(config, data)
    # Before the folder is made, so that a mistake leaves nothing behind.
    untimed = replace(config, channels_last=config.channels_last is True)
    check_trainable(config, (learn := _learner(untimed, data, start)).model, data.about.shape)
    config = with_fastest_settings(config, learn, world)
    del learn
    folder = world.gather(out or files.numbered_folder(name) if world.is_main else None)[0]
    with _holding(world, folder, config):
        return _run_seeds(world, folder, config, data, start, began)


def resume(folder: Path, began: float) -> int:
    """Continue the run in `folder`. Returns the exit status."""
    world, config = join_world(), files.read_config(folder)
    with _holding(world, folder, None):
        if _is_finished(world, folder):
            if world.is_main:
                print(f"{folder} has already finished.")
            return _conclude(world, folder)
        parts = list(files.seed_folders(folder, config).values())
        about = read_description(parts[0] / files.DATA) if (parts[0] / files.DATA).exists() else None
        data, start = load_data(config.data, about), None
        if about and data.about != about:
            raise InputError(
                f"{config.data.source} has changed since {folder} began, or another version of Pillow scales its "
                "images differently. Restore what has changed, or start a new run."
            )
        if (folder / files.START).exists():
            start = read_weights(folder / files.START)
        elif not CheckpointCB(parts[-1]).path.exists():  # a checkpoint has all the weights
            start = _start(config, data)
        return _run_seeds(world, folder, config, data, start, began)


def _absolute(path: str) -> str:
    return str(Path(path).expanduser().resolve())


@contextmanager
def _holding(world: World, folder: Path, new: Config | None) -> Iterator[None]:
    with ExitStack() as stack:
        if world.is_main:
            stack.enter_context(files.holding(folder, new))
        world.gather(None)  # no process starts before the folder is ours
        yield


def _is_finished(world: World, folder: Path) -> bool:
    return world.gather((folder / files.RESULT).exists())[0]


def _conclude(world: World, folder: Path) -> int:
    if not world.is_main:
        return 0
    result = files.read_result(folder)
    announce(folder, result)
    return int(result["status"] == "diverged")


def _start(config: Config, data: Data) -> Weights | None:
    return starting_weights(config, data.about.shape, len(data.about.classes))


def _learner(config: Config, data: Data, start: Weights | None) -> Learner:
    set_seed(config.seed, config.deterministic)
    device = device_of(config)
    return training_learner(config, data.about, data.loaders(config.batch_size, device), start, device)


def _run_seeds(world: World, folder: Path, config: Config, data: Data, start: Weights | None, began: float) -> int:
    """Run each seed that has not finished."""
    parts = files.seed_folders(folder, config)
    if start and world.is_main and not (folder / files.START).exists():
        files.write_weights(folder / files.START, start.state)  # so that the folder is all that a resumed run needs
    try:
        for seed, part in parts.items():
            own = replace(config, seed=seed, seeds=1)
            if part == folder:
                _run(world, folder, own, data, _learner(own, data, start), began)
            elif not _is_finished(world, part):
                with _holding(world, part, None if (part / files.CONFIG).exists() else own):
                    _run(world, part, own, data, _learner(own, data, start), began)
                _conclude(world, part)
            began = time.perf_counter()
    except _Stopped as stop:
        if world.is_main:
            print(f"Stopped. Continue with: {files.resume_command(folder)}")
        return 128 + stop.args[0]
    if len(parts) > 1 and world.is_main:
        files.write_json(folder / files.RESULT, summarise([files.read_result(part) for part in parts.values()]))
    if world.is_main:
        (folder / files.START).unlink(missing_ok=True)
    return _conclude(world, folder)


@reusing_memory()  # for scoring and the diagnosis too
def _run(world: World, folder: Path, config: Config, data: Data, learn: Learner, began: float) -> None:
    checkpoint = CheckpointCB(folder, config.checkpoint_every, resume=True)
    if world.is_main:
        if not (folder / files.DATA).exists():
            files.write_json(folder / files.DATA, asdict(data.about))
        if not checkpoint.path.exists():  # rows from before the first checkpoint will be made again
            (folder / files.METRICS).unlink(missing_ok=True)
        kind = f"{len(data.about.classes)} classes, {' x '.join(map(str, data.about.shape))}"
        images = f"{len(data.train[1]):,} images ({kind}) of {config.data.source}"
        say(learn, f"Training {config.model} on {images}, in {folder}")
    stopwatch, guard = Stopwatch(began), StopOnNaNCB()
    stats, grads = _statistics(config, learn) if config.stats else (None, None)
    records = [checkpoint, stopwatch, guard, CSVLoggerCB(folder / files.METRICS), ProgressCB(hint=False), stats, grads]
    restoring = _Restoring(checkpoint.path.exists())
    try:
        with _on_stop_signals(checkpoint.request_stop) as signals, using_threads(config.threads):
            learn.fit(config.epochs, cbs=[*training_callbacks(config), *records, restoring])
    except ValueError as error:
        if restoring.is_on:  # the checkpoint is damaged, or of other settings
            raise InputError(f"Cannot continue {folder}. {error}") from None
        raise
    if checkpoint.stopped or world.any(bool(signals)):  # one may come after the last batch
        raise _Stopped(signals[0] if signals else signal.SIGTERM)
    if world.is_main:
        save_results(folder, config, data, learn, stats, stopwatch, guard.stopped, world.size)


def _statistics(config: Config, learn: Learner) -> tuple[ActivationStats, GradStats]:
    replayed = config.compile or (config.cuda_graph and device_of(config) == "cuda")  # then no step can differ
    every = max(1, config.epochs * len(learn.dls.train) // RECORDED_STEPS)
    # Our models are a few blocks in a row, which say as much as all their layers, and are far quicker to plot.
    mods = list(learn.model.children()) if config.model in MODELS else None
    return ActivationStats(mods=mods, every=1 if replayed else every), GradStats(every=every)


@contextmanager
def _on_stop_signals(stop: Callable[[], None]) -> Iterator[list[int]]:
    """Call `stop` on Ctrl-C or SIGTERM, and list the signals. A second Ctrl-C interrupts at once."""
    received: list[int] = []

    def handle(number: int, frame: Any) -> None:
        if number == signal.SIGINT and number in received and join_world().size == 1:  # torchrun repeats the first
            raise KeyboardInterrupt
        received.append(number)
        stop()

    with ExitStack() as stack:
        for number in (signal.SIGINT, signal.SIGTERM):
            stack.callback(signal.signal, number, signal.signal(number, handle))
        yield received
