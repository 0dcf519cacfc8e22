"""A device that is not the CPU, for machines with no GPU: torch takes it for an accelerator, and CPU kernels run it.

As on CUDA, an operator refuses tensors from two devices, and what would make the host wait is noted in `waits`.
`launches` lists the operators that would each start a kernel, or a few for a list of tensors.
It cannot be uninstalled, and changes what torch takes for the accelerator, so it needs a process of its own.
"""

from functools import partial

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map

aten = torch.ops.aten
CPU_KERNEL = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
DEVICE = "pretend"

READS_VALUES = {"_local_scalar_dense", "nonzero", "equal", "masked_select", "bincount", "_unique2", "unique_dim"}
INDEXES = {"index", "index_put_", "_index_put_impl_"}

waits, launches = [], []
_libraries = []


def is_here(x):
    return isinstance(x, Tensor) and x.device.type == DEVICE


def to_host(x):
    """A tensor of the device as the CPU tensor in the same memory."""
    if isinstance(x, torch.device):
        return torch.device("cpu")
    if not is_here(x):
        return x
    memory = getattr(x.untyped_storage(), "memory", torch.UntypedStorage(0))
    return torch.empty(0, dtype=x.dtype).set_(memory, x.storage_offset(), x.shape, x.stride())


def to_here(host, t=None):
    """A CPU tensor as a tensor of the device in the same memory: a new one, or `t`."""
    t = torch._C._acc.create_empty_tensor((0,), host.dtype) if t is None else t
    memory = host.untyped_storage()
    storage = torch._C._construct_storage_from_data_pointer(memory.data_ptr(), torch.device(DEVICE, 0), memory.nbytes())
    storage.memory = memory
    place = host.storage_offset(), host.shape, host.stride()
    aten.set_.source_Storage_storage_offset.redispatch(CPU_KERNEL, t, storage, *place)
    return t


def note_waits(name, args, tensors):
    strangers = [t for t in tensors if not is_here(t) and t.ndim]
    if name in INDEXES:
        masked = any(index is not None and index.dtype == torch.bool for index in args[1])
        if not is_here(args[0]):
            raise RuntimeError("indices should be either on cpu or on the same device as the indexed tensor (cpu)")
        if strangers or (masked and (name == "index" or args[2].numel() > 1)):
            waits.append(name)
    elif strangers:
        raise RuntimeError(f"Expected all tensors to be on the same device, but {name} got {DEVICE} and cpu")
    elif name in READS_VALUES or (name == "repeat_interleave" and len(args) == 1):
        waits.append(name)


def run_on_host(op, *args, **kwargs):
    given = tree_leaves((args, kwargs))
    name = op.overloadpacket.__name__
    note_waits(name, args, [x for x in given if isinstance(x, Tensor)])
    launches.extend([] if name.startswith("empty") else [name])
    args, kwargs = tree_map(to_host, (args, kwargs))
    originals = {id(host): x for host, x in zip(tree_leaves((args, kwargs)), given) if is_here(x)}

    def back(result):
        if not isinstance(result, Tensor):
            return result
        original = originals.get(id(result))
        unmoved = original is not None and (original.shape, original.stride()) == (result.shape, result.stride())
        return original if unmoved else to_here(result, original)

    return tree_map(back, op(*args, **kwargs))


def copy(source, target, non_blocking=False):
    if is_here(source) != is_here(target) and not non_blocking:
        waits.append("copy")
    launches.append("copy")
    to_host(target).copy_(to_host(source))
    return target


def autocast(op, lower, *args):
    dtype = torch.get_autocast_dtype(DEVICE) if lower else torch.float32
    with torch.autocast(DEVICE, enabled=False):
        return op(*(x.to(dtype) if is_here(x) and x.is_floating_point() else x for x in args))


def install():
    from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

    _setup_privateuseone_for_python_backend(DEVICE)
    module = getattr(torch, DEVICE)
    module.get_amp_supported_dtype = lambda: [torch.float16, torch.bfloat16]
    module.get_rng_state = lambda device=None: torch.get_rng_state()
    module.set_rng_state = lambda state, device=None: torch.set_rng_state(state)
    everything, operators = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
    everything.fallback(run_on_host, "PrivateUse1")
    operators.impl("_copy_from", copy, "PrivateUse1")
    lists = aten._foreach_mul.Scalar, aten._foreach_add_.List, aten._foreach_mul_.Scalar
    for op in (aten.convolution.default, aten.convolution_backward.default, *lists):
        operators.impl(op, partial(run_on_host, op), "PrivateUse1")
    views = aten.as_strided.default, aten.view.default, aten._reshape_alias.default, aten.unfold.default
    for op in (*views, aten.set_.source_Tensor, aten.set_.source_Storage, aten.set_.source_Storage_storage_offset):
        operators.impl(op, partial(op.redispatch, CPU_KERNEL), "PrivateUse1")
    everything.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
    for op in (aten.conv2d.default, aten.linear.default, aten.cross_entropy_loss.default):
        operators.impl(op, partial(autocast, op, op is not aten.cross_entropy_loss.default), "AutocastPrivateUse1")
    _libraries.extend((everything, operators))
