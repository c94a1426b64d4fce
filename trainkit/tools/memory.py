"""`memory_report`: what is in use now. `profile_memory`: what a training pass needs, layer by layer."""

import weakref
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from trainkit.analysis.graph import ModuleCall
from trainkit.analysis.memory import Memory, format_bytes, read_memory
from trainkit.analysis.recorder import Recorder
from trainkit.analysis.sandbox import sandbox
from trainkit.data import batches, tensors_in
from trainkit.engine import split_target
from trainkit.findings import Code, SettingsError
from trainkit.tools import probe
from trainkit.tools.result import Part, Result, Table, Verdict

_NEARLY_FULL = 0.9  # the share in use


MEMORY_NEARLY_FULL = Code(
    "memory-nearly-full",
    severity="warning",
    stage="toolbox",
    means="main memory or a device's memory is nearly used up. From `memory_report`.",
    measured="over 90% is in use. For main memory that counts all processes, against the container's limit if there "
    "is one. For a device it counts this process's live tensors, not the allocator's cache.",
    fix="lower the batch size and accumulate gradients, or drop tensors that are no longer needed.",
    limits="when the job is sized to fill the memory and every batch has the same shape.",
)


@dataclass(frozen=True, repr=False)
class MemoryReport(Verdict, Memory):
    def _headline(self) -> str:
        return f"Memory: {self._verdict()}"

    def _parts(self) -> Iterator[Part]:
        total = self.limit or self.total
        amounts = [
            ("this process", self.rss, None, self.peak_rss, total),
            ("container" if self.limit else "machine", total - self.available, None, None, total),
            *((d.name, d.allocated, d.cached, d.peak, d.total) for d in self.devices),
        ]
        rows = [
            [
                name,
                *("" if n is None else format_bytes(n) for n in (used, cached, peak, capacity)),
                f"{used / capacity:.0%}",
            ]
            for name, used, cached, peak, capacity in amounts
        ]
        yield Table(["", ">in use", ">cached", ">peak", ">total", ">share"], rows)

    __str__ = Verdict.__repr__  # rather than Memory's


def memory_report() -> MemoryReport:
    """The memory of this process, of the machine and of each device in use, in bytes."""
    return judge_memory(read_memory())


def judge_memory(memory: Memory) -> MemoryReport:
    shares = {"main memory": memory.used_share, **{d.name: d.used_share for d in memory.devices}}
    findings = [
        MEMORY_NEARLY_FULL.finding(
            f"{share:.0%} of {name} is in use, so a slightly larger batch may not fit.",
            [name],
            evidence={"used_share": share, "threshold": _NEARLY_FULL},
            help="Lower the batch size and accumulate gradients, or drop tensors that are no longer needed.",
        )
        for name, share in shares.items()
        if share > _NEARLY_FULL
    ]
    return MemoryReport(**vars(memory), findings=findings)


@dataclass(frozen=True)
class LayerMemory:
    name: str
    kind: str
    parameter_bytes: int
    gradient_bytes: int
    activation_bytes: int  # what the layer made that is still held when backward starts
    output_bytes: int


@dataclass(frozen=True, repr=False)
class MemoryProfile(Result):
    layers: list[LayerMemory]
    batch_size: int
    batch_bytes: int
    parameter_bytes: int
    buffer_bytes: int
    gradient_bytes: int
    activation_bytes: int
    peak_bytes: int  # of all tensors together
    peak_phase: str  # "forward" or "backward"

    def _headline(self) -> str:
        return f"Peak memory {format_bytes(self.peak_bytes)}, in {self.peak_phase}, for a batch of {self.batch_size}"

    def _parts(self) -> Iterator[Part]:
        amounts = [
            (layer.parameter_bytes, layer.gradient_bytes, layer.activation_bytes, layer.output_bytes)
            for layer in self.layers
        ]
        rows = [
            [layer.name or "(model)", layer.kind, *(format_bytes(n) if n else "" for n in counts)]
            for layer, counts in zip(self.layers, amounts, strict=True)
        ]
        totals = self.parameter_bytes, self.gradient_bytes, self.activation_bytes
        rows.append(["total", "", *map(format_bytes, totals), ""])
        # Layers that take over a fifth of the total stand out.
        heavy = [index for index, counts in enumerate(amounts) if sum(counts[:3]) > sum(totals) / 5]
        yield Table(["layer", "type", ">parameters", ">gradients", ">activations", ">output"], rows, heavy)
        yield (
            "Activations are the tensors that a layer made and that are still held when backward starts.\n"
            f"The peak leaves out the optimizer; Adam would add {format_bytes(2 * self.gradient_bytes)}."
        )


def profile_memory(model: nn.Module, loader: Iterable[Any]) -> MemoryProfile:
    """Counts every tensor of one forward and backward pass, in training mode, on the loader's first batch."""
    model, source = probe.unwrapped(model), probe.source_of(loader)
    with sandbox({"model": model} | probe.loader_objects(source)), torch.enable_grad():
        if not (first := source.peek(1)):
            raise SettingsError("the loader gives no batches")
        if first[0].error is not None:
            raise first[0].error
        args, kwargs = probe.arguments(model, _inputs(model, first[0].data))
        if not model.training:
            model.train()
        model.zero_grad()
        with _AllocationTracker(model) as tracker:
            output = model(*args, **kwargs)
            held, forward_peak = tracker.held(), tracker.peak
            _backward(output)

        layers = list(_layers(model, held, tracker.outputs))
        batch_bytes = probe.bytes_of(set(batches.tensors((args, kwargs)).values()))
        return MemoryProfile(
            layers=layers,
            batch_size=batches.row_count(first[0].data),
            batch_bytes=batch_bytes,
            parameter_bytes=sum(layer.parameter_bytes for layer in layers),
            buffer_bytes=probe.bytes_of(model.buffers()),
            gradient_bytes=sum(layer.gradient_bytes for layer in layers),
            activation_bytes=sum(layer.activation_bytes for layer in layers),
            peak_bytes=batch_bytes + probe.bytes_of(probe.state_of(model)) + tracker.peak,
            peak_phase="backward" if tracker.peak > forward_peak else "forward",
        )


class _AllocationTracker(Recorder):
    """Follows each new storage from the operation that made it until it is freed, on any device."""

    follows_modules = follows_kernels = True

    def __init__(self, model: nn.Module) -> None:
        super().__init__(model)
        self.outputs: Counter[nn.Module] = Counter()
        self._model, self.peak, self._in_use = model, 0, 0
        self._live: dict[int, tuple[nn.Module, int]] = {}  # by storage: the module that made it, and its bytes

    def after_module(self, call: ModuleCall, outputs: list[Tensor]) -> None:
        if probe.is_layer(call.module) and not self.in_backward:  # a checkpointed block runs again there
            self.outputs[call.module] += probe.bytes_of(outputs)

    def held(self) -> Counter[nn.Module]:
        totals: Counter[nn.Module] = Counter()
        for module, count in list(self._live.values()):
            totals[module] += count
        return totals

    def kernel(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        result = function(*args, **kwargs)
        old = _storages((args, kwargs))  # a view, or a result written in place, takes no memory
        for key, storage in _storages(result).items():
            if key not in old and key not in self._live:
                self._live[key] = self._owner(), storage.nbytes()
                self._in_use += storage.nbytes()
                weakref.finalize(storage, self._free, key)
        self.peak = max(self.peak, self._in_use)
        return result

    def _owner(self) -> nn.Module:
        """The layer that is running or, between layers, the innermost module."""
        modules = [call.module for call in self.running if call.path is not None] or [self._model]
        return next(filter(probe.is_layer, modules), modules[-1])

    def _free(self, key: int) -> None:
        self._in_use -= self._live.pop(key)[1]


def _storages(value: Any) -> dict[int, torch.UntypedStorage]:
    found = (t.untyped_storage() for t in tensors_in(value) if t.layout == torch.strided)
    return {storage._cdata: storage for storage in found}


def _inputs(model: nn.Module, batch: Any) -> Any:
    """The batch without its target, unless the model takes that too."""
    if isinstance(batch, Mapping) and probe.accepts(model, (), batch):
        return batch
    args, kwargs, _ = split_target(batch)
    return (kwargs or tuple(args)) if probe.accepts(model, tuple(args), kwargs) else batch


def _backward(output: Any) -> None:
    """From the model's own loss or, failing that, from all its outputs."""
    loss = output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", None)
    roots = [t for t in batches.tensors(loss if isinstance(loss, Tensor) else output).values() if t.requires_grad]
    if roots:
        torch.autograd.backward(roots, [torch.ones_like(root) for root in roots])


def _layers(model: nn.Module, held: Counter[nn.Module], outputs: Counter[nn.Module]) -> Iterator[LayerMemory]:
    owned = {module: own for _, module, own in probe.layers_of(model)}
    for path, module in model.named_modules():
        if module in owned or held[module]:
            own = owned.get(module, [])
            gradients = probe.bytes_of(p.grad for p in own if p.grad is not None)
            yield LayerMemory(
                path, type(module).__name__, probe.bytes_of(own), gradients, held[module], outputs[module]
            )
