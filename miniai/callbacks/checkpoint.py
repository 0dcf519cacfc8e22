"""Saving a run as it goes, and continuing it exactly."""

from __future__ import annotations

import weakref
from collections import deque
from collections.abc import Iterable, Iterator
from itertools import islice
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

from miniai.callback import Callback, CancelFitException, FitFinished, Run, say
from miniai.callbacks import runs, snapshots
from miniai.callbacks.files import move_aside, unused_name, write_atomically
from miniai.callbacks.snapshots import Snapshot
from miniai.state import loader_state, rng_state, set_loader_state, set_rng_state
from miniai.tensors import own_copy

if TYPE_CHECKING:
    from miniai.learner import Learner

FIRST_FIT_NAME = "first-fit.pt"


class CheckpointCB(Callback):
    """Keep `folder/checkpoint.pt` up to date: after each epoch, and also after `every` optimizer steps if given.

    With `resume=True` the first fit continues from that file, bit for bit, or starts fresh where there is none.
    `fit(n)` then means n epochs in all. Without it, a folder that holds a checkpoint is refused.
    """

    order = -1000  # outermost, so that it sees only moments at which every other callback is at rest
    in_probes = False

    def __init__(self, folder: str | PathLike[str], every: int | None = None, resume: bool = False) -> None:
        if every is not None and every < 1:
            raise ValueError(f"CheckpointCB(every={every}): give a number of optimizer steps of 1 or more, or None.")
        self.path = Path(folder).expanduser() / snapshots.CHECKPOINT_NAME
        self.every, self.resume = every, resume
        self.stopped = False
        self._stop_requested = False
        self._learner: weakref.ref[Learner] | None = None  # whose run the file holds
        self._saved: Snapshot | None = None  # a checkpoint that is being resumed
        self._fit = 1  # 2 for every fit after the first one that was trained to its end
        self._is_complete = False
        self._keep_as: Path | None = None  # where the file is copied before it is next replaced

    def request_stop(self) -> None:
        """Save at the next clean step and end the fit, setting `stopped`. Safe to call from a signal handler."""
        self._stop_requested = True

    def before_fit(self, learn: Learner) -> None:
        self.stopped, self._warned, self._last_save = False, False, 0
        self._in_pass = self._idle = True not in learn.passes
        if self._idle:
            return
        self._settings = runs.settings_of(learn)
        self._passes: dict[str, list[Snapshot]] = {"train": [], "valid": []}
        self._first_states = {name: loader_state(getattr(learn.dls, name, None)) for name in self._passes}
        self._saved = learn.world.gather(self._open(learn) if learn.world.is_main else None)[0]
        if self._saved is None:
            return
        runs.check_same_run(learn, self._saved, self._settings, self.path)
        run = self._saved["run"]
        self._last_save = run["n_steps"]
        if run["finished"] or run["epoch"] >= learn.n_epochs:
            learn.epochs, learn.epoch = range(0), max(run["epoch"] - 1, 0)
            say(learn, f"The run in {self.path.parent} is already finished, after {run['epoch']} epochs: loaded it.")
        else:
            learn.epochs = range(run["epoch"], learn.n_epochs)
            say(learn, f"Resuming from {self.path}: epoch {run['epoch']}, after {run['n_steps']} steps.")

    def _open(self, learn: Learner) -> Snapshot | None:
        """The checkpoint to resume, if any, having made sure that saving will destroy no other run."""
        self.path.parent.mkdir(parents=True, exist_ok=True)
        first_fit = self.path.with_name(FIRST_FIT_NAME)
        if self.path.exists() and self._learner and self._learner() is learn:
            if self._is_complete and self._fit == 1:
                self._fit, self._keep_as = 2, self._keep_as or first_fit
            return None
        self._fit, self._is_complete, self._keep_as = 1, False, None
        if not self.path.exists():
            return None
        if self._learner:
            say(learn, f"The checkpoint of the earlier learner is now {move_aside(self.path)}.")
            return None
        if not self.resume:
            raise FileExistsError(
                f"{self.path.parent} holds the checkpoint of another run. Pass resume=True, or choose another folder."
            )
        saved = snapshots.read(self.path)
        if saved.get("run", {}).get("fit", 1) == 1:
            return saved
        # The program goes on to fit again, so its first fit must not start from where a later one got to.
        self._keep_as = unused_name(self.path)
        say(learn, f"{self.path} is of a later fit, and is kept as {self._keep_as.name} if that runs again.")
        return snapshots.read(first_fit)

    def around_epoch(self, learn: Learner, run: Run) -> None:
        if self._in_pass:  # a pass that a callback runs inside another is no place to resume at
            return run()
        if self._saved:
            if not self._saved["run"]["training"] and learn.training:
                return None
            self._restore(learn, self._saved)
            if self._saved["run"]["done"] is None:
                self._saved = None
        elif learn.training and learn.n_steps:
            self._save(learn, learn.epoch)
        self._in_pass, self._reading, self._is_read = True, False, False
        try:
            run()
        except CancelFitException as cancel:
            if not learn.world.any(not self._is_read) and learn.training == learn.passes[-1]:
                self._is_complete = isinstance(cancel, FitFinished)
                self._save(learn, learn.epoch + 1, finished=self._is_complete)
            raise
        finally:
            self._in_pass = False

    def around_batches(self, learn: Learner, run: Run) -> None:
        if self._idle or self._reading:
            return run()
        self._reading, learn.batches = True, self._read(learn, learn.batches)
        run()
        self._is_read = True

    def _read(self, learn: Learner, batches: Iterable[tuple[int, Any]]) -> Iterator[tuple[int, Any]]:
        """Pass the batches on, saving between two of them where that is due."""
        name, batches = "train" if learn.training else "valid", iter(batches)
        loader, done = getattr(learn.dls, name), 0
        if self._saved:
            # Reading the pass again from its start is the one way to put any loader, and its workers, where they were.
            done = self._saved["run"]["done"]
            _rewind(loader, self._passes[name][-1])
            deque(islice(batches, done), maxlen=0)
            self._restore(learn, self._saved, loaders=False)  # again, as `before_epoch` has run since
            self._saved = None
        else:
            earlier = self._passes[name] if _has_lasting_workers(learn, loader) else []
            self._passes[name] = [*earlier, {"rng": rng_state(), "loader": self._loader_state(learn, name)}]
        for item in batches:
            yield item
            done += 1
            if not learn.accumulating:
                stop = learn.world.any(self._stop_requested)
                if stop or (self.every and learn.n_steps // self.every > self._last_save // self.every):
                    self._save(learn, learn.epoch, done)
                if stop:
                    self.stopped, self._stop_requested = True, False
                    raise CancelFitException

    def after_fit(self, learn: Learner) -> None:
        if self._saved:
            self._restore(learn, self._saved)
        elif learn.n_steps:
            self._save(learn, learn.epoch + 1)
        self._is_complete |= not self._idle

    def cleanup_fit(self, learn: Learner) -> None:
        self._saved = None

    def _loader_state(self, learn: Learner, name: str) -> Snapshot:
        """A loader's generators, and those of its integers that have changed: the others are its settings."""
        first = self._first_states[name]
        return {
            part: {key: x for key, x in state.items() if type(x) is not int or x != first.get(part, {}).get(key)}
            for part, state in loader_state(getattr(learn.dls, name, None)).items()
        }

    def _save(self, learn: Learner, epoch: int, done: int | None = None, finished: bool = False) -> None:
        """Save at the start of `epoch`, or after `done` batches of the pass that is running."""
        self._last_save = learn.n_steps
        if learn.world.any(not snapshots.is_finite(learn.model)):
            if not self._warned:
                say(learn, f"The weights are not finite after {learn.n_steps} steps, so they are not saved.")
            self._warned = True
            return
        own = {"rng": rng_state(), "passes": self._passes}
        own["loaders"] = {name: self._loader_state(learn, name) for name in self._passes}
        run = {
            "settings": self._settings,
            "fit": self._fit,
            "epoch": epoch,
            "training": learn.training or done is None,
            "done": done,
            "n_steps": learn.n_steps,
            "finished": finished,
            "ranks": learn.world.gather(own),
            "outside": {name: t.detach() for name, t in runs.outside_the_model(learn).items()},
            "gradients": {name: p.grad for name, p in runs.with_gradients(learn).items() if p.grad is not None},
        }

        def write(snapshot: Snapshot) -> None:
            stateful = runs.stateful_callbacks(learn)
            run["callbacks"] = {name: snapshots.portable(cb.state_dict()) for name, cb in stateful.items()}
            run["required"] = runs.required_names(stateful)
            if learn.world.is_main:
                if self._keep_as:
                    write_atomically(self._keep_as, lambda file: file.write(self.path.read_bytes()))
                    self._keep_as = None
                snapshots.write(snapshot | {"run": run}, self.path)

        snapshots.take(learn, write)
        self._learner = weakref.ref(learn)

    def _restore(self, learn: Learner, saved: Snapshot, loaders: bool = True) -> None:
        run, own = saved["run"], saved["run"]["ranks"][learn.world.rank]
        before = own_copy(learn.model.state_dict()) if loaders else None
        try:
            snapshots.load_weights(learn.model, saved["model"], self.path)
            if "optimizer" in saved:
                snapshots.load_optimizer(learn.opt, saved["optimizer"]["state"])
            for name, cb in runs.stateful_callbacks(learn).items():
                if name in run["callbacks"]:
                    cb.load_state_dict(own_copy(run["callbacks"][name]))
        except Exception:
            if before is not None:
                learn.model.load_state_dict(before)
            raise
        for name, tensor in runs.outside_the_model(learn).items():
            tensor.detach().copy_(run["outside"].get(name, tensor.detach()))
        for name, parameter in runs.with_gradients(learn).items():
            gradient = run["gradients"].get(name)
            parameter.grad = None if gradient is None else snapshots.laid_out_like(parameter, gradient)
        learn.n_steps, self._learner = run["n_steps"], weakref.ref(learn)
        if loaders:
            self._restore_loaders(learn, run, own)
        set_rng_state(own["rng"])

    def _restore_loaders(self, learn: Learner, run: Snapshot, own: Snapshot) -> None:
        self._passes = own["passes"]
        running = None if run["done"] is None else "train" if run["training"] else "valid"
        for name, passes in self._passes.items():
            loader: Any = getattr(learn.dls, name, None)
            if learn.epochs and _has_lasting_workers(learn, loader):
                # Their random state is out of reach and runs on from epoch to epoch, so they live those again.
                for start in passes[:-1] if name == running else passes:
                    _rewind(loader, start)
                    deque(loader, maxlen=0)
            if name != running:
                set_loader_state(loader, own["loaders"][name])


def _rewind(loader: Any, start: Snapshot) -> None:
    set_rng_state(start["rng"])
    set_loader_state(loader, start["loader"])


def _has_lasting_workers(learn: Learner, loader: Any) -> bool:
    return learn.world.size == 1 and getattr(loader, "persistent_workers", False)
