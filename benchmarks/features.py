"""Each feature of the library beside the plain PyTorch way of doing the same, on inputs that nothing was tuned on."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn, optim
from torch.utils.flop_counter import FlopCounterMode
from torcheval.metrics import MulticlassAccuracy
from torchvision.transforms import v2

import miniai

LR = 1e-3


@dataclass
class Workload:
    """Random uint8 images, a model for them, and a batch size."""

    shape: tuple[int, ...]
    batch_size: int
    layers: Callable[[], list[nn.Module]]

    def load(self) -> None:
        self.x, self.y = torch.randint(256, self.shape, dtype=torch.uint8), torch.randint(10, self.shape[:1])
        self.n_valid = len(self.y) // 8

    def model(self) -> nn.Sequential:
        torch.manual_seed(0)
        return nn.Sequential(*self.layers())

    def batches(self, training: bool = True) -> Iterator[tuple[Tensor, Tensor]]:
        rows = torch.randperm(len(self.y)) if training else torch.arange(self.n_valid)
        return ((self.x[i] / 255, self.y[i]) for i in rows.split(self.batch_size * (1 if training else 2)))

    def learner(self, *cbs: miniai.Callback) -> miniai.Learner:
        valid = self.x[: self.n_valid], self.y[: self.n_valid]
        dls = miniai.DataLoaders.from_tensors((self.x, self.y), valid, self.batch_size)
        return miniai.Learner(self.model(), dls, F.cross_entropy, LR, cbs)


def _convolutions() -> list[nn.Module]:
    blocks = [m for ni, nf in [(3, 16), (16, 32), (32, 64)] for m in (nn.Conv2d(ni, nf, 3, 2, 1), nn.ReLU())]
    return [*blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 10)]


def _dense(n_in: int, depth: int) -> list[nn.Module]:
    hidden = [m for i in range(depth - 1) for m in (nn.Linear(32 if i else n_in, 32), nn.ReLU())]
    return [nn.Flatten(), *hidden, nn.Linear(32, 10)]


WORKLOADS = {
    "small": Workload((512, 1, 12, 12), 32, partial(_dense, 144, 2)),
    "colour, 64 px": Workload((1536, 3, 64, 64), 96, _convolutions),
    "600,000 rows": Workload((600_000, 1, 12, 12), 2000, partial(_dense, 144, 2)),
    "200 layers": Workload((1280, 1, 12, 12), 32, partial(_dense, 144, 200)),
    "5,000 steps": Workload((20_000, 1, 8, 8), 4, partial(_dense, 64, 2)),
}


class Plain:
    """A plain loop. Each subclass adds one feature as a user would write it."""

    def __init__(self, work: Workload) -> None:
        self.work, self.model = work, work.model()
        self.opt = optim.SGD(self.model.parameters(), LR)
        self.start()
        for self.i, (x, y) in enumerate(work.batches()):
            self.loss(x, y).backward()
            self.step()
        self.finish()
        self.model.eval()
        with torch.no_grad():
            for x, y in work.batches(training=False):
                self.loss(x, y)

    def start(self) -> None: ...

    def finish(self) -> None: ...

    def loss(self, x: Tensor, y: Tensor) -> Tensor:
        return F.cross_entropy(self.model(x), y)

    def step(self) -> None:
        self.opt.step()
        self.opt.zero_grad()


class PlainMetrics(Plain):
    def start(self) -> None:
        self.accuracy, self.losses = MulticlassAccuracy(), []

    def loss(self, x: Tensor, y: Tensor) -> Tensor:
        preds = self.model(x)
        loss = F.cross_entropy(preds, y)
        self.accuracy.update(preds.detach(), y)
        self.losses.append(loss.item())
        return loss


class PlainSchedule(Plain):
    def start(self) -> None:
        self.schedule = optim.lr_scheduler.OneCycleLR(self.opt, LR, -(-len(self.work.y) // self.work.batch_size))

    def step(self) -> None:
        super().step()
        self.schedule.step()


class PlainGradients(Plain):
    def loss(self, x: Tensor, y: Tensor) -> Tensor:
        return super().loss(x, y) / 4

    def step(self) -> None:
        if self.i % 4 == 3:
            nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
            super().step()


class PlainAverage(Plain):
    def start(self) -> None:
        update = optim.swa_utils.get_ema_multi_avg_fn(0.999)
        self.average = optim.swa_utils.AveragedModel(self.model, multi_avg_fn=update, use_buffers=True)

    def step(self) -> None:
        super().step()
        self.average.update_parameters(self.model)


class PlainActivations(Plain):
    def start(self) -> None:
        self.stats: list[Any] = []
        for layer in self.model:
            layer.register_forward_hook(self.note)

    def note(self, layer: nn.Module, inputs: Any, output: Tensor) -> None:
        if layer.training:
            output = output.detach()
            self.stats.append((output.mean(), output.std(), output.abs().histc(40, 0, 10)))


class PlainGradientStats(Plain):
    def start(self) -> None:
        self.stats: list[Any] = []

    @torch.no_grad()
    def step(self) -> None:
        before = [(p, p.clone(), p.grad.norm()) for p in self.model.parameters()]
        super().step()
        self.stats.append([(norm, (p - old).norm() / old.norm()) for p, old, norm in before])


class PlainLSUV(Plain):
    @torch.no_grad()
    def start(self) -> None:
        x = next(self.work.batches())[0]
        for layer in self.model:
            if hasattr(layer, "weight"):
                nn.init.orthogonal_(layer.weight)
                layer.weight /= layer(x).std()
                layer.bias -= layer(x).mean()
            x = layer(x)


class PlainMixUp(Plain):
    def start(self) -> None:
        self.mix = v2.MixUp(alpha=0.4, num_classes=10)

    def loss(self, x: Tensor, y: Tensor) -> Tensor:
        return super().loss(*(self.mix(x, y) if self.model.training else (x, y)))


class PlainCheckpoints(Plain):
    def finish(self) -> None:
        with tempfile.TemporaryDirectory() as folder, Path(folder, "model.pt").open("wb") as file:
            torch.save([self.model.state_dict(), self.opt.state_dict(), torch.get_rng_state()], file)
            file.flush()
            os.fsync(file.fileno())


def _fit_with(*makers: Callable[[], miniai.Callback]) -> Callable[[Workload], None]:
    return lambda work: work.learner(*(make() for make in makers)).fit()


def _fit_with_checkpoints(work: Workload) -> None:
    with tempfile.TemporaryDirectory() as folder:
        work.learner(miniai.CheckpointCB(folder)).fit()


def _fit_and_diagnose(work: Workload) -> None:
    work.learner(stats := miniai.ActivationStats()).fit()
    stats.diagnose()


@torch.no_grad()
def _plain_predictions(work: Workload) -> None:
    model = work.model().eval()
    for column in zip(*((model(x), y) for x, y in work.batches(training=False))):
        torch.cat(column)


@torch.no_grad()
def _plain_scores(work: Workload) -> None:
    model, accuracy, losses = work.model().eval(), MulticlassAccuracy(), []
    for x, y in work.batches(training=False):
        accuracy.update(preds := model(x), y)
        losses.append(F.cross_entropy(preds, y).item())
    accuracy.compute()


class _LogCB(miniai.Callback):
    def after_loss(self, learn: miniai.Learner) -> None:
        learn.log("size", learn.preds.abs())


class PlainLog(Plain):
    def start(self) -> None:
        self.sizes: list[float] = []

    def loss(self, x: Tensor, y: Tensor) -> Tensor:
        preds = self.model(x)
        self.sizes.append(preds.abs().mean().item())
        return F.cross_entropy(preds, y)


def _fit_by_steps(work: Workload) -> None:
    learn = work.learner(_LogCB())
    learn.fit(steps_per_epoch=len(learn.dls.train))


@torch.no_grad()
def _plain_summary(work: Workload) -> None:
    model, rows = work.model(), []
    for layer in model:
        layer.register_forward_hook(lambda m, x, y: rows.append((y.shape, sum(p.numel() for p in m.parameters()))))
    with FlopCounterMode(display=False):
        model(next(work.batches())[0])


def _export(work: Workload) -> None:
    with tempfile.TemporaryDirectory() as folder:
        work.learner().export(Path(folder, "model.pt2"))


def _plain_export(work: Workload) -> None:
    example, shapes = (work.x[:2] / 255,), ({0: torch.export.Dim.DYNAMIC},)
    with tempfile.TemporaryDirectory() as folder:
        program = torch.export.export(work.model().eval(), example, dynamic_shapes=shapes)
        torch.export.save(program, Path(folder, "model.pt2"))


FEATURES: dict[str, tuple[Callable[[Workload], object], Callable[[Workload], object]]] = {
    "A bare fit": (_fit_with(), Plain),
    "Metrics and bars": (_fit_with(lambda: miniai.MetricsCB(MulticlassAccuracy()), miniai.ProgressCB), PlainMetrics),
    "One-cycle schedule": (_fit_with(miniai.OneCycleCB), PlainSchedule),
    "Accumulation and clipping": (_fit_with(partial(miniai.GradAccumCB, 4), miniai.GradClipCB), PlainGradients),
    "Weight averaging": (_fit_with(miniai.EMACB), PlainAverage),
    "Activation statistics and diagnosis": (_fit_and_diagnose, PlainActivations),
    "Gradient statistics": (_fit_with(miniai.GradStats), PlainGradientStats),
    "LSUV": (_fit_with(miniai.LSUVCB), PlainLSUV),
    "MixUp": (_fit_with(miniai.MixUpCB), PlainMixUp),
    "Checkpoints": (_fit_with_checkpoints, PlainCheckpoints),
    "`capture_preds`": (lambda work: work.learner().capture_preds(), _plain_predictions),
    "`validate`": (lambda work: work.learner(miniai.MetricsCB(MulticlassAccuracy())).validate(), _plain_scores),
    "`infer`": (lambda work: work.learner().infer(work.x[: work.n_valid]), _plain_predictions),
    "`steps_per_epoch` and `log`": (_fit_by_steps, PlainLog),
    "`export`": (_export, _plain_export),
    "`summary`": (lambda work: work.learner().summary(), _plain_summary),
}
