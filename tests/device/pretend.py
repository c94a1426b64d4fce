"""A pretend accelerator, `pretend:0`. The CPU's kernels do its work, under the rules of a GPU.

- Its tensors do not mix with the CPU's, have no `numpy()`, and take no CPU generator. It has random numbers of its own.
- `state.waits` lists each time that the host would have had to wait for it.
- A kernel that meets a bad index gives garbage, and from then on the device only raises, as after CUDA's assert.

`install` cannot be undone, so call it in a process of its own, before any backward pass. There are no sparse tensors,
streams, pinned memory or `torch.Generator("pretend")`. It uses private parts of torch.
"""

import os
import re
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache, partial, wraps

import torch
from torch import Tensor
from torch.utils.backend_registration import _DummyBackendModule, _setup_privateuseone_for_python_backend

NAME = "pretend"
ASSERTED = "CUDA error: device-side assert triggered"

aten = torch.ops.aten
_KEY = "PrivateUse1"
_CPU_KERNEL = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_AUTOCAST = torch._C.DispatchKeySet(torch._C.DispatchKey.AutocastPrivateUse1)
_HOST = torch.device("cpu")

_VIEWS = ("as_strided", "view", "_reshape_alias", "unfold", "view_as_real", "view_as_complex")
# Left to themselves, these would look for a vendor's kernel, or take a slow path.
_WHOLE = ("convolution", "convolution_backward", "native_layer_norm", "native_group_norm")
_INDEXING = {"index", "_index_put_impl_"}
_TAKE_HOST_TENSORS = {"_ctc_loss", "_ctc_loss_backward"}
_WAITING = {"_local_scalar_dense", "equal", "nonzero", "masked_select", "bincount", "_unique2", "unique_dim"}
_NOT_DETERMINISTIC = {"adaptive_max_pool2d_backward", "_adaptive_avg_pool2d_backward", "_ctc_loss_backward"}
_IN_HALF = ("linear", "matmul", "mm", "bmm", "addmm", "baddbmm", "conv1d", "conv2d", "scaled_dot_product_attention")
_IN_FULL = ("cross_entropy_loss", "nll_loss", "mse_loss", "binary_cross_entropy_with_logits", "layer_norm")
# The CPU's words for what a GPU finds only inside the kernel.
_FOUND_IN_KERNEL = re.compile(
    r"(ind(ex|ices)|target).*out of (DATA )?(bounds|range)|out of range: tried|not in the valid range"
    r"|between 0 and 1|probability tensor|invalid multinomial|idx >= 0",
    re.IGNORECASE,
)


@dataclass
class State:
    has_float64: bool = True  # MPS has none
    reports_late: bool = False  # whether a failed assert shows only when the host next waits
    waits: list[str] = field(default_factory=list)
    asserted: bool = False
    generator: torch.Generator = field(default_factory=torch.Generator)
    libraries: list = field(default_factory=list)  # their kernels go when they do


state = State()


def install():
    """Makes it the device of every trainer in this process, and returns it."""
    _setup_privateuseone_for_python_backend(NAME, _Backend())
    others, kernels = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
    state.libraries += others, kernels
    others.fallback(_run, _KEY)
    kernels.impl("_copy_from", _copy, _KEY)
    for op in (*(getattr(aten, name).default for name in _VIEWS), aten.set_.source_Storage_storage_offset):
        kernels.impl(op, partial(_view, op), _KEY)
    for op in (getattr(aten, name).default for name in _WHOLE):
        kernels.impl(op, partial(_run, op), _KEY)
    kernels.impl("_thnn_fused_lstm_cell", _lstm_cell, f"Autograd{_KEY}")
    kernels.impl("_thnn_fused_gru_cell", _gru_cell, f"Autograd{_KEY}")
    # So that `model.to` keeps each Parameter, as it does for CUDA.
    kernels.impl("_has_compatible_shallow_copy_type", lambda *_: True, _KEY)
    others.fallback(torch.library.fallthrough_kernel, f"Autocast{_KEY}")
    for name in (*_IN_HALF, *_IN_FULL):
        op = getattr(aten, name).default
        kernels.impl(op, partial(_autocast, op, name in _IN_HALF), f"Autocast{_KEY}")
    # With no allocator, torch's own would crash in `deepcopy` and `torch.save`.
    clone, cpu = torch.UntypedStorage.clone, torch.UntypedStorage.cpu
    torch.UntypedStorage.clone = lambda s: _device_storage(clone(s.host)) if s.device.type == NAME else clone(s)
    torch.UntypedStorage.cpu = lambda s: clone(s.host) if s.device.type == NAME else cpu(s)
    torch._tensor_str.tensor_totype = Tensor.float  # torch prints in float64, except on MPS
    torch.accelerator.synchronize = _Backend().synchronize
    os.environ["ACCELERATE_TORCH_DEVICE"] = f"{NAME}:0"
    return torch.device(NAME, 0)


class _Backend(_DummyBackendModule):
    """What `torch.cuda` is to CUDA. Its generator lives on the host, as CUDA's does."""

    def get_amp_supported_dtype(self):
        return [torch.float16, torch.bfloat16]

    def get_rng_state(self, device=None):
        return state.generator.get_state()

    def set_rng_state(self, new, device=None):
        state.generator.set_state(new)

    def manual_seed(self, seed):
        state.generator.manual_seed(seed + 1)  # not the CPU's stream

    manual_seed_all = manual_seed

    def synchronize(self, device=None):
        _launch("synchronize", waits=True)


def _launch(name, waits):
    if state.asserted and (waits or not state.reports_late):
        state.reports_late = False
        raise torch.AcceleratorError(ASSERTED)
    if waits:
        state.waits.append(name)


def _native(kernel):
    """A real kernel has no Python frames, so none of this file's may be taken for the user's line."""

    @wraps(kernel)
    def run(*args, **kwargs):
        try:
            return kernel(*args, **kwargs)
        except Exception as error:
            error.__traceback__ = None
            raise

    return run


@_native
def _view(op, *args, **kwargs):
    return op.redispatch(_CPU_KERNEL, *args, **kwargs)


@_native
def _copy(source, target, non_blocking=False):
    crosses = source.is_cpu != target.is_cpu
    _launch("copy to the host" if target.is_cpu else "copy to the device", waits=crosses and not non_blocking)
    _refuse_float64(source, target)
    _on_host(target).copy_(_on_host(source))
    return target


@_native
def _run(op, *args, **kwargs):
    """Any kernel: the CPU's, on tensors over the same memory."""
    name, given = op._opname, {}
    host_args, host_kwargs = _lower(args, given), {key: _lower(value, given) for key, value in kwargs.items()}
    _refuse_mixing(op, args, kwargs, [tensor for tensor, _ in given.values() if tensor.is_cpu])
    by_mask = name in _INDEXING and any(i is not None and (i.is_cpu or i.dtype == torch.bool) for i in args[1])
    _launch(name, waits=name in _WAITING or by_mask)
    if name in _NOT_DETERMINISTIC and torch.are_deterministic_algorithms_enabled():
        raise RuntimeError(f"{name} does not have a deterministic implementation")
    for place in _tensor_places(op):  # the 3 of `x % 3` arrives as a number
        if place < len(args) and isinstance(number := args[place], int | float):
            host_args[place] = torch.tensor(number, dtype=torch.float64 if isinstance(number, float) else None)
    with _own_random_numbers(op):
        return _lift(_asserting(op, host_args, host_kwargs), given)


def _lower(value, given):
    """An argument for the CPU. `given` gets each tensor with its host's, by the id of the latter."""
    if isinstance(value, Tensor):
        host = _on_host(value)
        given[id(host)] = value, host
        return host
    if isinstance(value, list | tuple):
        return [_lower(part, given) for part in value]
    return _HOST if isinstance(value, torch.device) else value


def _lift(host, given):
    """A result for the device."""
    if not isinstance(host, Tensor):
        return type(host)(_lift(part, given) for part in host) if isinstance(host, list | tuple) else host
    if id(host) not in given:
        _refuse_float64(host)
        return _on_device(host)
    original = given[id(host)][0]
    return original if original.shape == host.shape else _on_device(host, into=original)  # `out` was resized


def _asserting(op, args, kwargs):
    try:
        if not (state.asserted and "backward" in op._opname):  # which would trust the forward pass's indices
            return op(*args, **kwargs)
    except (IndexError, RuntimeError) as error:
        if not _FOUND_IN_KERNEL.search(str(error)):
            raise
    state.asserted = True
    return op(*map(_garbage, args), **kwargs)


def _garbage(value):
    if isinstance(value, list):
        return list(map(_garbage, value))
    if not isinstance(value, Tensor) or value.dtype == torch.bool:
        return value
    return torch.full_like(value, 0.5 if value.is_floating_point() else 0)


def _refuse_mixing(op, args, kwargs, on_cpu):
    """A CPU scalar may be read, and CPU indices may index."""
    if any(isinstance(value, torch.Generator) for value in (*args, *kwargs.values())):
        raise RuntimeError(f"Expected a '{NAME}' device type for generator but found 'cpu'")
    if not on_cpu or op._opname in _TAKE_HOST_TENSORS:
        return
    if op._opname in _INDEXING:
        on_cpu = [tensor for tensor in on_cpu if not any(tensor is index for index in args[1])]
    written = kwargs.get("out", args[0] if op._schema.is_mutable else None)
    if any(tensor.ndim or tensor is written for tensor in on_cpu):
        raise RuntimeError(f"Expected all tensors to be on the same device, but {op} got {NAME}:0 and cpu")


def _refuse_float64(*tensors):
    if not state.has_float64 and any(tensor.dtype == torch.float64 for tensor in tensors):
        raise TypeError(f"Cannot convert a {NAME} Tensor to float64")


@cache
def _tensor_places(op):
    if torch._C._should_allow_numbers_as_tensors(op._opname):
        return ()
    return [place for place, argument in enumerate(op._schema.arguments) if str(argument.type) == "Tensor"]


@contextmanager
def _own_random_numbers(op):
    if torch.Tag.nondeterministic_seeded not in op.tags:
        yield
        return
    hosts = torch.get_rng_state()
    torch.set_rng_state(state.generator.get_state())
    try:
        yield
    finally:
        state.generator.set_state(torch.get_rng_state())
        torch.set_rng_state(hosts)


def _on_host(tensor):
    if tensor.is_cpu:
        return tensor
    memory = tensor.untyped_storage().host
    return torch.empty(0, dtype=tensor.dtype, device=_HOST).set_(
        memory, tensor.storage_offset(), tensor.shape, tensor.stride()
    )


def _on_device(host, into=None):
    into = torch._C._acc.create_empty_tensor((0,), host.dtype) if into is None else into
    storage = _device_storage(host.untyped_storage())
    return aten.set_.source_Storage_storage_offset.redispatch(
        _CPU_KERNEL, into, storage, host.storage_offset(), host.shape, host.stride()
    )


def _device_storage(memory):
    storage = torch._C._construct_storage_from_data_pointer(memory.data_ptr(), torch.device(NAME, 0), memory.nbytes())
    storage.host = memory  # which keeps it alive, and is shared by views
    return storage


@_native
def _autocast(op, in_half, *args, **kwargs):
    dtype = torch.get_autocast_dtype(NAME) if in_half else torch.float32
    with torch._C._ExcludeDispatchKeyGuard(_AUTOCAST):
        return op(*(a.to(dtype) if isinstance(a, Tensor) and a.is_floating_point() else a for a in args), **kwargs)


def _lstm_cell(of_input, of_hidden, cell, input_bias=None, hidden_bias=None):
    gates = of_input + of_hidden if input_bias is None else of_input + of_hidden + (input_bias + hidden_bias)
    keep, forget, _, show = gates.sigmoid().chunk(4, 1)
    cell = forget * cell + keep * gates.chunk(4, 1)[2].tanh()
    return show * cell.tanh(), cell, gates


def _gru_cell(of_input, of_hidden, hidden, input_bias=None, hidden_bias=None):
    if input_bias is not None:
        of_input, of_hidden = of_input + input_bias, of_hidden + hidden_bias
    reset, keep, _ = (of_input + of_hidden).sigmoid().chunk(3, 1)
    new = (of_input.chunk(3, 1)[2] + reset * of_hidden.chunk(3, 1)[2]).tanh()
    return new + keep * (hidden - new), of_input
