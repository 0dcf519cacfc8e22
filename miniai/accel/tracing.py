"""Watching a real step, to learn what a recording of it would hold as constant."""

from __future__ import annotations

import weakref
from collections import Counter
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from miniai.accel.safety import PLAIN, Unsafe
from miniai.state import rng_state
from miniai.tensors import leaves, tensors_in

aten = torch.ops.aten


@dataclass
class Trace:
    """What a step did: a recording serves only steps that do the same."""

    operators: Counter[Any]  # each with its arguments that are not tensors
    outside: dict[int, torch.UntypedStorage]  # memory that it used and did not make, kept from being freed
    on_host: list[tuple[Tensor, Tensor]]  # the CPU tensors that it read, each with the value that it had

    def difference(self, other: Trace) -> str | None:
        """How another step differs, as a phrase."""
        for name, _ in (self.operators - other.operators) + (other.operators - self.operators):
            return f"the step's operators, or the numbers given to them, differ from batch to batch (at {name})"
        if self.outside.keys() != other.outside.keys():
            return "the step reads a tensor that is replaced from batch to batch (change it in place)"
        return None

    def host_is_unchanged(self) -> bool:
        """Whether the CPU tensors have the same values. A kernel gets those by value. This runs on every batch."""
        return all(torch.equal(tensor, value) for tensor, value in self.on_host)


def _dense(values: Any) -> list[Tensor]:
    return [t for t in values if type(t) in (Tensor, torch.nn.Parameter) and t.layout == torch.strided]


def _address(t: Tensor) -> int:
    return t.untyped_storage().data_ptr()


class _Watcher(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.device = device
        self.operators: Counter[Any] = Counter()
        self.made: set[int] = set()
        self.read: dict[int, weakref.ref[torch.UntypedStorage]] = {}
        self.on_host: dict[Hashable, tuple[Tensor, Tensor]] = {}
        self.veto: str | None = None

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # so that a compiled model stays compiled while it is watched

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op is aten.detach.default:
            return op(*args)
        given = list(leaves([args, kwargs or {}]))
        if op is aten.lift_fresh.default:  # torch.tensor() of Python numbers
            given = [repr(args[0].tolist())] if args[0].is_cpu else []
        if op.namespace == "aten":
            self.operators[op, repr([x for x in given if isinstance(x, PLAIN)])] += 1
        inputs = _dense(given)
        for t in inputs:
            self._note(t)
        result = op(*args, **(kwargs or {}))
        outputs = _dense(leaves(result))
        self.made |= set(map(_address, outputs)) - set(map(_address, inputs))
        if op in (aten._to_copy.default, aten.copy_.default) and len({t.device for t in inputs + outputs}) > 1:
            self.veto = "the step copies a tensor from one device to another"
        return result

    def _note(self, t: Tensor) -> None:
        if (address := _address(t)) and address not in self.made:
            self.read[address] = weakref.ref(t.untyped_storage())
            if t.device != self.device and not t.is_cpu:
                self.veto = f"the step uses {t.device} as well as {self.device}"
            elif t.device != self.device and (view := (t.data_ptr(), t.shape, t.stride())) not in self.on_host:
                self.on_host[view] = t, t.clone()


def trace(run: Callable[[], Any], device: torch.device, renewed: Callable[[], Any]) -> Trace:
    """Call `run` under watch. Veto other devices, and draws from a random generator on the host.

    `renewed()` then gives a nest of the tensors that are new in each step: its batch and its results.
    """
    before = rng_state()
    with _Watcher(device) as watcher:
        run()
    after = rng_state()
    if before["python"] != after["python"] or before["numpy"] != after["numpy"]:
        raise Unsafe("the step draws from Python's or numpy's random generator")
    if device.type != "cpu" and not torch.equal(before["torch"], after["torch"]):
        raise Unsafe("the step draws from torch's random generator on the CPU")
    if watcher.veto:
        raise Unsafe(watcher.veto)
    # Compiled code makes tensors unseen. Those have been freed by now, or are results.
    own = set(map(_address, _dense(tensors_in(renewed()))))
    outside = {at: memory for at, ref in watcher.read.items() if at not in own and (memory := ref()) is not None}
    return Trace(watcher.operators, outside, list(watcher.on_host.values()))
