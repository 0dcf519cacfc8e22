"""Scenarios that `test_distributed.py` runs in two real processes, and again in one for comparison."""

import sys
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn, optim
from torch.utils.data import DataLoader, TensorDataset

from miniai import *  # noqa: F403
from tests.helpers import On, blobs, in_batches, loaders, mlp, raising

# ruff: noqa: F405

world = join_world()
SIZE = 16 // world.size  # so one process has batches twice as large


def resident(n=69):
    return DataLoaders.from_tensors(blobs(n), blobs(21, 1), SIZE)


def fit(dls, *cbs, model=None, kind=Learner, epochs=2, opt_func=optim.SGD):
    model = model or mlp(seed=world.rank)  # the main process's weights must win
    set_seed(0)
    learn = kind(model, dls, F.cross_entropy, 0.1, [MetricsCB(accuracy), DistributedCB(), *cbs], opt_func)
    learn.fit(epochs)
    return {"weights": model.state_dict(), "history": learn.metrics.history, "steps": learn.n_steps}


class Unsized:
    def __iter__(self):
        return iter(in_batches(blobs(69), SIZE))


def torch_loaders():
    return loaders(*(DataLoader(TensorDataset(*blobs(n)), SIZE, shuffle=n > 50) for n in (69, 21)))


def with_unused():
    model = mlp()
    model.unused = nn.Parameter(torch.ones(1))
    return model


def last_rank_raises(event, error):
    def when(learn):
        return (
            world.rank == world.size - 1 and learn.training and learn.epoch == 1 and getattr(learn, "iter", 0) in (2, 4)
        )

    return On(**{event: raising(error, when)})


def listed(n):
    return loaders(in_batches(blobs(64), SIZE), in_batches(blobs(n), SIZE))


def second_on_last_rank(learn):
    return world.rank == world.size - 1 and not learn.training and learn.iter == 1


def five_samples():
    import torchmetrics

    model, data = nn.Linear(2, 2, bias=False), (torch.eye(2)[[0, 1, 1, 1, 1]], torch.ones(5, dtype=torch.long))
    nn.init.eye_(model.weight)
    results = {}
    for size in (1, 2, 8):
        metrics = MetricsCB(accuracy, torchmetrics.Accuracy("multiclass", num_classes=2), sum=torchmetrics.SumMetric())
        metrics.metrics["sum"].update = lambda preds, y, add=metrics.metrics["sum"].update: add(y.sum())
        dls = loaders(None, DataLoader(TensorDataset(*data), size))
        Learner(model, dls, F.cross_entropy, cbs=[metrics, DistributedCB()]).fit(train=False)
        results[size] = metrics.history
    return results


def like_one_process():
    results = {
        "resident": fit(resident(), OneCycleCB()),
        "an even split": fit(resident(64)),
        "less than a round": fit(resident(5)),
        "torch's loader": fit(torch_loaders(), GradClipCB(0.5)),
        "no length": fit(loaders(Unsized(), Unsized())),
        "accumulation": fit(resident(), GradAccumCB(3), OneCycleCB(), kind=MomentumLearner, model=with_unused()),
        "frozen": fit(resident(), On(before_epoch=lambda learn: learn.model[0].requires_grad_(learn.epoch == 0))),
        "average": fit(resident(), EMACB(), SaveBestCB(), EarlyStopCB(patience=1, min_delta=9), epochs=5),
        "hard examples": fit(resident(), HardExamplesCB(), epochs=3),
        "accelerate": fit(resident(), AccelerateCB(mixed_precision="no")),
        "a cancel while accumulating": fit(
            listed(64), GradAccumCB(2), last_rank_raises("after_loss", CancelBatchException)
        ),
        "a cancel in validation": fit(listed(320), On(after_loss=raising(CancelBatchException, second_on_last_rank))),
        "five samples": five_samples(),
    }
    for event in ("before_epoch", "before_batch", "after_loss", "after_backward", "after_step", "after_epoch"):
        for error in (CancelBatchException, CancelEpochException, CancelFitException):
            if "epoch" not in event or error is not CancelBatchException:
                cancel = last_rank_raises(event, error) if event != "before_epoch" else None
                cancel = cancel or On(
                    before_epoch=raising(error, lambda x: world.rank == world.size - 1 and x.epoch == 1)
                )
                result = fit(loaders(in_batches(blobs(69), SIZE)), cancel, epochs=3)
                results[f"{error.__name__} in {event}"] = {key: result[key] for key in ("weights", "steps")}
    return results


def resumed(folder):
    def run(name, place=None):
        checkpoint = CheckpointCB(folder / name, resume=True)

        def stop(learn):
            if world.rank == 1 and (learn.epoch, learn.training, learn.iter) == place:
                checkpoint.request_stop()

        cbs = [
            LSUVCB(),
            HardExamplesCB(),
            GradAccumCB(2),
            OneCycleCB(),
            EMACB(),
            ProgressCB(),
            CSVLoggerCB(folder / name / "log.csv"),
        ]
        model = mlp(world.rank, norm=True, dropout=0.3)
        return fit(resident(), checkpoint, On(after_batch=stop), *cbs, model=model, epochs=3, opt_func=optim.Adam)

    for place in [(0, True, 1), (1, True, 4), (2, False, 0)]:
        run("broken", place=place)
    return [run("broken"), run("unbroken")]


def exchanges():
    """How often DistributedDataParallel is asked to average, in 2 epochs of 4 batches."""
    calls = []

    def count(module, *args):
        calls.extend([1] * isinstance(module, nn.parallel.DistributedDataParallel))

    with nn.modules.module.register_module_forward_hook(count):
        fit(resident(64), GradAccumCB(2))
    return len(calls)


def failure():
    try:
        fit(resident(), last_rank_raises("after_loss", KeyError("planted")))
    except Exception as error:
        return repr(error)


def die_in_backward():
    model = mlp()
    model[0].weight.register_hook(lambda gradient: 1 / 0 if world.rank else None)
    fit(resident(), model=model)


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    if sys.argv[2] == "die":
        die_in_backward()
    results = {"like one": like_one_process(), "resumed": resumed(folder), "exchanges": exchanges(), "error": failure()}
    torch.save(results, folder / f"rank{world.rank}.pt")
