"""The same training job through miniai and its peers, each set up for speed.

All get the same model, resident loaders, fused AdamW, one-cycle schedule, and a loss and an accuracy for each pass.
Only miniai shows bars. Each calls `job.end_epoch()` after a validation pass.
"""

from __future__ import annotations

import logging
import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn, optim
from torcheval.metrics import MulticlassAccuracy

import miniai

LR = 1e-3


@dataclass
class Job:
    """One run, and the times at which its epochs ended."""

    model: nn.Module
    dls: miniai.DataLoaders
    epochs: int
    device: str
    marks: list[float] = field(default_factory=lambda: [time.perf_counter()])

    def end_epoch(self) -> None:
        if self.device == "cuda":
            torch.cuda.synchronize()
        self.marks.append(time.perf_counter())

    def optimizer(self, *_: Any) -> optim.Optimizer:
        return optim.AdamW(self.model.parameters(), LR, fused=True)

    def schedule(self, opt: optim.Optimizer) -> Any:
        return optim.lr_scheduler.OneCycleLR(opt, LR, total_steps=self.epochs * len(self.dls.train))


class Scores:
    """The mean loss and the accuracy of a pass, kept on the device."""

    def __init__(self, device: str) -> None:
        self.accuracy, self.loss = MulticlassAccuracy(device=torch.device(device)), torch.zeros((), device=device)

    def add(self, preds: Tensor, y: Tensor, loss: Tensor) -> None:
        self.accuracy.update(preds.detach(), y)
        self.loss.add_(loss.detach(), alpha=len(y))

    def close(self) -> tuple[float, float]:
        result = float(self.loss / self.accuracy.num_total), float(self.accuracy.compute())
        self.accuracy.reset()
        self.loss.zero_()
        return result


def with_miniai(job: Job, *cbs: miniai.Callback) -> None:
    class Marks(miniai.Callback):
        order = 99

        def after_epoch(self, learn: miniai.Learner) -> None:
            if not learn.training:
                job.end_epoch()

    usual = [miniai.MetricsCB(MulticlassAccuracy()), miniai.ProgressCB(), miniai.OneCycleCB(), miniai.CudaGraphCB()]
    miniai.Learner(job.model, job.dls, F.cross_entropy, LR, [*usual, Marks(), *cbs], job.optimizer).fit(job.epochs)


def plain(job: Job, make_step: Callable[[nn.Module], Any] | None = None) -> None:
    opt, scores = job.optimizer(), Scores(job.device)
    schedule, step = job.schedule(opt), (make_step or eager_step)(job.model)
    for _ in range(job.epochs):
        job.model.train()
        for x, y in job.dls.train:
            scores.add(*step(x, y))
            opt.step()
            schedule.step()
            opt.zero_grad()
        scores.close()
        job.model.eval()
        with torch.no_grad():
            for x, y in job.dls.valid:
                scores.add(*step(x, y))
        scores.close()
        job.end_epoch()


def eager_step(model: Any) -> Callable[[Tensor, Tensor], tuple[Tensor, Tensor, Tensor]]:
    def step(x: Tensor, y: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        preds = model(x)
        loss = F.cross_entropy(preds, y)
        if model.training:
            loss.backward()
        return preds.detach(), y, loss.detach()

    return step


def compiled(job: Job) -> None:
    mode = "reduce-overhead" if job.device == "cuda" else None
    plain(job, lambda model: eager_step(torch.compile(model, mode=mode, dynamic=False)))


def graph_step(model: nn.Module) -> Callable[[Tensor, Tensor], Any]:
    """A step from a hand-written CUDA graph for each mode and shape, with no check and no copy of its results."""
    eager, graphs, parameters = eager_step(model), {}, list(model.parameters())

    def step(x: Tensor, y: Tensor) -> Any:
        key = model.training, x.shape
        if key not in graphs:
            inputs, graph, side = (x.clone(), y.clone()), torch.cuda.CUDAGraph(), torch.cuda.Stream()
            side.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(side):
                eager(*inputs)
            torch.cuda.current_stream().wait_stream(side)
            model.zero_grad()
            with torch.cuda.graph(graph):
                outputs = eager(*inputs)
            graphs[key] = graph, inputs, outputs, [p.grad for p in parameters]
        graph, inputs, outputs, gradients = graphs[key]
        torch._foreach_copy_(inputs, (x, y))
        graph.replay()
        for parameter, gradient in zip(parameters, gradients):
            parameter.grad = gradient
        return outputs

    return step


def with_lightning(job: Job) -> None:
    import lightning

    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    train_scores, valid_scores = Scores(job.device), Scores(job.device)

    class Module(lightning.LightningModule):
        def __init__(self) -> None:
            super().__init__()
            self.model = job.model

        def training_step(self, batch: Any, _: int) -> Tensor:
            preds = self.model(batch[0])
            loss = F.cross_entropy(preds, batch[1])
            (train_scores if self.training else valid_scores).add(preds, batch[1], loss)
            return loss

        validation_step = training_step

        def on_train_epoch_end(self) -> None:
            train_scores.close(), valid_scores.close()
            job.end_epoch()

        def configure_optimizers(self) -> Any:
            opt = job.optimizer()
            return [opt], [{"scheduler": job.schedule(opt), "interval": "step"}]

    with warnings.catch_warnings(action="ignore"):
        trainer = lightning.Trainer(accelerator=job.device, devices=1, max_epochs=job.epochs, barebones=True)
        trainer.fit(Module(), job.dls.train, job.dls.valid)


def with_ignite(job: Job) -> None:
    from ignite.engine import Events, create_supervised_evaluator, create_supervised_trainer

    opt, scores = job.optimizer(), Scores(job.device)
    schedule = job.schedule(opt)
    trainer = create_supervised_trainer(
        job.model, opt, F.cross_entropy, output_transform=lambda x, y, preds, loss: scores.add(preds, y, loss)
    )
    evaluator = create_supervised_evaluator(
        job.model, output_transform=lambda x, y, preds: scores.add(preds, y, F.cross_entropy(preds, y))
    )
    trainer.add_event_handler(Events.ITERATION_COMPLETED, lambda: schedule.step())

    @trainer.on(Events.EPOCH_COMPLETED)
    def validate() -> None:
        scores.close()
        evaluator.run(job.dls.valid)
        scores.close()
        job.end_epoch()

    trainer.run(job.dls.train, job.epochs)


def with_fastai(job: Job) -> None:
    from fastai.basics import Callback, DataLoaders, Learner, OptimWrapper, accuracy

    opt = job.optimizer()
    schedule = job.schedule(opt)

    class Marks(Callback):
        def after_step(self) -> None:
            schedule.step()

        def after_epoch(self) -> None:
            job.end_epoch()

    dls = DataLoaders(job.dls.train, job.dls.valid, device=None)
    learn = Learner(dls, job.model, F.cross_entropy, metrics=accuracy, cbs=Marks(), lr=LR)
    learn.opt, learn.recorder.train_metrics = OptimWrapper(opt=opt), True
    with learn.no_logging():
        learn.fit(job.epochs)


CONTENDERS: dict[str, Callable[[Job], None]] = {
    "miniai": with_miniai,
    "plain loop": plain,
    "torch.compile": compiled,
    "Lightning": with_lightning,
    "Ignite": with_ignite,
    "fastai": with_fastai,
}
