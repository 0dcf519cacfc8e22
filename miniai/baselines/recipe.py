"""From a config to a Learner."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn, optim

from miniai.accel import CompileCB, CudaGraphCB, DistributedCB, MixedPrecision
from miniai.augment import CutMixCB, HardExamplesCB, MixUpCB, RandCrop, RandErase, RandFlip, RandResizedCrop
from miniai.baselines.adapt import Weights, build_model, load_weights
from miniai.baselines.config import AugmentConfig, Config, InputError
from miniai.baselines.data import Description
from miniai.baselines.finetune import HeadFirstCB, body_of, graded
from miniai.callback import Callback
from miniai.callbacks import EMACB
from miniai.init import LSUVCB, BatchTransformCB
from miniai.learner import DeviceCB, Learner, MetricsCB
from miniai.sgd import LinearDecayCB, Muon, OneCycleCB, fused, grouped
from miniai.speed.settings import using_threads
from miniai.speed.trials import TRIAL_SHARE, fastest, run_trials
from miniai.state import keeping_rng
from miniai.tensors import def_device
from miniai.training import accuracy
from miniai.world import World


def device_of(config: Config) -> str:
    """The device that a config asks for."""
    if config.device not in ("auto", "cpu", def_device):
        raise InputError(f"`device` is {config.device}, which this machine lacks. Use auto.")
    return def_device if config.device == "auto" else config.device


def scoring_learner(config: Config, about: Description, dls: Any, weights: Weights | None, device: str) -> Learner:
    """The model with all that decides its predictions: what training, `eval` and `predict` share."""
    model = build_model(config, about.shape, len(about.classes))
    if weights:
        load_weights(model, weights, len(about.classes))
    torch.backends.cudnn.benchmark = not config.deterministic
    cbs: list[Callback] = [DeviceCB(device, channels_last=bool(config.channels_last))]
    if config.data.normalize:
        mean, std = (torch.tensor(values, device=device)[:, None, None] for values in (about.mean, about.std))
        normalize = on_images(lambda x: (x - mean).div_(std))
        normalize.order = 0.5  # after the augmentation, so that what a shift brings in is black
        cbs.append(normalize)
    if config.precision == "mixed" or (config.precision == "auto" and device == "cuda"):
        cbs.append(MixedPrecision())
    loss_func = partial(nn.functional.cross_entropy, label_smoothing=config.label_smoothing)
    return Learner(model, dls, loss_func, config.lr, cbs, opt_func=None)  # making one imports much of torch


def training_learner(config: Config, about: Description, dls: Any, weights: Weights | None, device: str) -> Learner:
    """`scoring_learner` with the config's optimizer."""
    learn, opt_func = scoring_learner(config, about, dls, weights, device), _opt_func(config)
    if config.body_lr < 1:
        opt_func = grouped(opt_func, graded(body_of(learn.model, len(about.classes)), config.body_lr))
    learn.opt_func = opt_func
    return learn


def with_fastest_settings(config: Config, learn: Learner, world: World) -> Config:
    """`config` with each of its automatic settings of speed decided: on a CPU, by timing `learn` under them.

    `learn` must have none of those yet. A run that is to be repeatable is not timed, as timings vary.
    """
    if device_of(config) != "cpu":
        return config
    is_open = {"channels_last": config.channels_last == "auto", "precision": config.precision == "auto"}
    is_open["threads"] = config.threads is None
    n_batches = 0 if config.deterministic else config.epochs * len(learn.dls.train) // world.size
    with keeping_rng(), using_threads(config.threads):
        batch = next(iter(learn.dls.train))
        trials = run_trials(learn, batch, n_batches, TRIAL_SHARE, [name for name in is_open if is_open[name]])
    best = fastest(trials).settings
    was_refused = any(trial.dropped and trial.settings.channels_last for trial in trials) and not best.channels_last
    chosen = {
        "channels_last": not was_refused,
        "precision": "mixed" if best.precision else "full",
        "threads": best.threads,
    }
    return replace(config, **world.gather({name: chosen[name] for name in is_open if is_open[name]})[0])


def check_trainable(config: Config, model: nn.Module, shape: list[int]) -> None:
    """Refuse settings that would fail in the first step, or teach the model nothing."""
    if config.augment.shift >= min(shape[1:]):
        raise InputError(f"`augment.shift` must be less than the images' side, which is {min(shape[1:])} pixels.")
    if config.batch_size == 1 and any(isinstance(layer, (nn.BatchNorm1d, nn.BatchNorm2d)) for layer in model.modules()):
        raise InputError(f"`batch_size` is 1, but the BatchNorm layers of {config.model} need at least 2.")


def training_callbacks(config: Config) -> list[Callback]:
    """What a config adds for the fit."""
    optional: list[tuple[Any, Callable[[], Callback]]] = [
        (config.lsuv, LSUVCB),
        (config.head_first, partial(HeadFirstCB, round(config.head_first * config.epochs))),
        (config.schedule == "linear", LinearDecayCB),
        (config.schedule == "one_cycle", partial(_one_cycle, config.momentum)),
        (config.augment.mix == "cutmix", CutMixCB),
        (config.augment.mix == "mixup", MixUpCB),
        (config.hard_examples, HardExamplesCB),
        (config.ema, partial(EMACB, config.ema)),
        (config.compile, CompileCB),
        (config.cuda_graph, CudaGraphCB),
    ]
    cbs = [MetricsCB(accuracy=accuracy), DistributedCB(), on_images(_augmentation(config.augment), on_val=False)]
    return cbs + [make() for wanted, make in optional if wanted]


def _one_cycle(momentum: float) -> Callback:
    """The schedule sets the momentum, so it must be told the config's. 0.9 gives the usual 0.85 to 0.95."""
    swing = min(momentum, 1 - momentum) / 2
    return OneCycleCB(base_momentum=momentum - swing, max_momentum=momentum + swing)


def on_images(transform: Callable[[Tensor], Tensor], on_val: bool = True) -> BatchTransformCB:
    """A callback that applies `transform` to the images of each batch."""
    return BatchTransformCB(lambda batch: (transform(batch[0]), *batch[1:]), on_val=on_val)


def _augmentation(config: AugmentConfig) -> nn.Module:
    steps = nn.Sequential()
    if config.crop < 1:
        steps.append(RandResizedCrop(scale=(config.crop, 1)))
    if config.flip:
        steps.append(RandFlip())
    if config.shift:
        steps.append(RandCrop(config.shift))
    if config.erase:
        steps.append(RandErase(config.erase, max_num=1))
    return steps


def _opt_func(config: Config) -> Callable[..., Any]:
    momentum, decay = config.momentum, config.weight_decay
    if config.optimizer == "muon":
        own = {"adamw_lr": config.adamw_lr, "renormalise": config.renormalise, "ns_steps": 3}
        return partial(Muon, momentum=momentum, weight_decay=decay, **own)  # type: ignore[arg-type]
    if config.optimizer == "adamw":
        return fused(partial(optim.AdamW, betas=(momentum, 0.999), weight_decay=decay))
    return fused(partial(optim.SGD, momentum=momentum, weight_decay=decay))
