"""Data-parallel training over several processes."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from miniai.accel.shards import shard
from miniai.accel.world import Ranks, join_world
from miniai.callback import Callback, CancelBatchException, CancelEpochException, CancelFitException, Run
from miniai.callbacks.grads import trained_parameters
from miniai.replay import graph_safe
from miniai.state import seed_generators

if TYPE_CHECKING:
    from miniai.learner import Learner


class _Owner(nn.Module):
    """Holds the parameters for DistributedDataParallel, which then needs to see only the loss.

    So `learn.model` stays the plain model, whatever a custom step does with it.
    """

    def __init__(self, parameters: list[Tensor]) -> None:
        super().__init__()
        self.held = nn.ParameterList(parameters)
        if parameters[0].is_cpu:  # with none unused, every process logs a notice; on a GPU, one would cost a wait
            self.unused = nn.Parameter(torch.zeros(1))

    def forward(self, loss: Tensor) -> Tensor:
        return loss


class DistributedCB(Callback):
    """Under `torchrun`, share each pass among the processes and average their gradients. Alone, do nothing.

    Give every process the same, whole data; the batch size is per process. Metrics count each sample once, only the
    main process prints and writes, and a cancel or an error on one process ends the same thing on all.
    """

    order = -150  # inside gradient accumulation, outside loss scaling
    in_probes = False

    def __init__(self) -> None:
        self._world: Ranks | None = None
        self._ddp: Any = None

    def around_fit(self, learn: Learner, run: Run) -> None:
        first = next(cb for cb in learn.cbs if isinstance(cb, DistributedCB))
        if first is not self or not isinstance(world := join_world(), Ranks):
            return run()
        self._world = learn.world = world
        self._held: list[Tensor] = []
        if not world.is_main:  # so that dropout and augmentation differ
            seed_generators(int(torch.randint(2**62, ())) + world.rank)
        try:
            with world.agreeing("fit"):
                run()
            self._copy_main_weights(learn)
        except CancelFitException:
            self._copy_main_weights(learn)
            raise
        finally:
            self._world, self._ddp, self._held = None, None, []
            world.forget_ending()

    def around_epoch(self, learn: Learner, run: Run) -> None:
        self._together("pass", run)

    def around_batch(self, learn: Learner, run: Run) -> None:
        n_steps = learn.n_steps
        try:
            self._together("batch", run)
        except (CancelBatchException, CancelEpochException):
            if self._world and learn.n_steps > n_steps:  # some processes have been through `zero_grad`, and some not
                learn.model.zero_grad()
            raise

    def _together(self, region: str, run: Run) -> None:
        if self._world is None:
            return run()
        with self._world.agreeing(region):
            run()

    def around_batches(self, learn: Learner, run: Run) -> None:
        if self._world is None:
            return run()
        if not learn.training:
            self._copy_main_weights(learn)  # running statistics differ, and one model is to be scored
        whole = learn.dl
        learn.dl = own = shard(whole, self._world, learn.n_inp)
        try:
            run()
        finally:
            own.close()  # type: ignore[attr-defined]
            learn.dl = whole

    def around_compute(self, learn: Learner, run: Run) -> None:
        if self._world and learn.training:
            # Now, and not at the start of the fit, because LSUV sets the weights on the first batch.
            trained = [p for p in trained_parameters(learn) if p.requires_grad]
            if list(map(id, trained)) != list(map(id, self._held)):
                self._copy_main_weights(learn)
                self._ddp, self._held = None, trained
                self._ddp = nn.parallel.DistributedDataParallel(_Owner(trained), find_unused_parameters=True)
        run()
        if self._world and not learn.training:
            self._world.vote("validation")  # so that a cancelled batch is scored nowhere

    @graph_safe  # alone it does nothing, and CudaGraphCB refuses several processes by itself
    def around_backward(self, learn: Learner, run: Run) -> None:
        if (world := self._world) is None:
            return run()
        loss = learn.loss
        share = world.batch_own * world.size / world.batch_total
        learn.loss = loss if share == 1 else loss * share
        self._exchanged = not learn.accumulating
        try:
            world.vote("backward")
            if learn.accumulating:
                return run()
            world.can_vote = False
            learn.loss = self._ddp(learn.loss)
            run()
            world.can_vote = True
        finally:
            learn.loss = loss

    def around_update(self, learn: Learner, run: Run) -> None:
        if self._world and not self._exchanged:  # the loader ended inside a window of accumulation
            has_gradient = self._world.gather([p.grad is not None for p in self._held])
            for parameter, *flags in zip(self._held, *has_gradient):
                if any(flags):
                    parameter.grad = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
                    _in_place(dist.all_reduce, [parameter.grad.div_(self._world.size)])
            self._exchanged = True
        run()

    def around_step(self, learn: Learner, run: Run) -> None:
        if self._world:
            self._world.vote("step")  # a cancel in `after_backward` must spare every copy of the weights
        run()

    def _copy_main_weights(self, learn: Learner) -> None:
        if self._world:
            self._world.vote("copying the weights")
            _in_place(
                lambda t: dist.broadcast(t, 0),
                dict.fromkeys([*learn.model.parameters(), *learn.model.buffers(), *trained_parameters(learn)]),
            )


def _in_place(exchange: Any, tensors: Iterable[Tensor]) -> None:
    """Apply a collective, which takes only contiguous tensors, to each of `tensors`."""
    for tensor in tensors:
        dense = tensor.detach().contiguous()
        exchange(dense)
        if dense.data_ptr() != tensor.data_ptr():
            tensor.detach().copy_(dense)
