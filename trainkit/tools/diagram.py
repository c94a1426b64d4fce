"""`visualize_model`: a diagram of how data really flows through a model."""

import io
import os
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from trainkit.analysis.graph import ModuleCall, Op
from trainkit.analysis.sandbox import sandbox
from trainkit.findings import SettingsError, counted
from trainkit.tools import drawing, graph, probe
from trainkit.tools.result import Part, Result, Table, as_html, shapes_text

_IMAGE_SUFFIXES = (".svg", ".png", ".pdf")
_MAX_PIXELS = 30_000  # along one side of a PNG


@dataclass(frozen=True, repr=False)
class Diagram(Result):
    model: str
    nodes: list[graph.Node]
    edges: list[graph.Edge]

    def save(self, path: str | os.PathLike[str]) -> Path:
        """Writes the picture as SVG, PNG or PDF, or the text as TXT, by the path's suffix."""
        path = Path(path)
        if (suffix := path.suffix.lower()) == ".txt":
            path.write_text(f"{self}\n", encoding="utf-8")
        elif suffix in _IMAGE_SUFFIXES:
            path.write_bytes(self._picture(suffix[1:]))
        else:
            raise SettingsError(f"cannot save a diagram as {path.name}: use {', '.join(_IMAGE_SUFFIXES)} or .txt")
        return path

    def _picture(self, kind: str) -> bytes:
        import matplotlib

        with matplotlib.rc_context({"svg.fonttype": "none", "savefig.bbox": None}), warnings.catch_warnings():
            if kind == "svg":  # the viewer draws the text, with its own fonts
                warnings.filterwarnings("ignore", "Glyph")
            figure, file = drawing.figure(self.nodes, self.edges), io.BytesIO()
            figure.savefig(file, format=kind, dpi=min(150, _MAX_PIXELS / max(figure.get_size_inches())))
        return file.getvalue()

    def _headline(self) -> str:
        return f"Data flow of {self.model}, in {counted(len(self.nodes), 'node')}"

    def _parts(self) -> Iterator[Part]:
        rows = [
            [lanes, node.label, node.path, shapes_text(node.shapes), f"{node.parameters:,}" if node.parameters else ""]
            for lanes, node in zip(drawing.text_graph(len(self.nodes), self.edges), self.nodes, strict=True)
        ]
        yield Table(["", "node", "module", "output", ">parameters"], rows, whole=True)

    def _repr_html_(self) -> str:
        svg = self._picture("svg").decode()
        picture = f'<div style="max-height:60em;overflow:auto">{svg[svg.index("<svg") :]}</div>'
        return f'<div class="tex2jax_ignore mathjax_ignore"><b>{as_html(self._headline())}</b>{picture}</div>'


def visualize_model(
    model: nn.Module, input_shape: Any = None, *, sample_input: Any = None, depth: int | None = None
) -> Diagram:
    """Traces one pass in eval mode, on `sample_input` or on zeros of `input_shape`, batch included.

    For several inputs, give a list or a dict of shapes. `depth` is how many levels of modules to open;
    by default, as many as stay readable.
    """
    model = probe.unwrapped(model)
    if (input_shape is None) == (sample_input is None):
        raise SettingsError("pass either input_shape, such as (1, 3, 32, 32), or sample_input")
    if depth is not None:
        probe.require_counts(depth=depth)
    with sandbox({"model": model}), torch.no_grad():
        model.eval()
        if input_shape is None:
            items = graph.record(model, *probe.arguments(model, sample_input))
        else:
            items = _record_on_zeros(model, input_shape)
    if not items:
        raise SettingsError("there is nothing to draw: the model took and returned no tensors")
    return Diagram(type(model).__name__, *graph.build(items, depth))


def _record_on_zeros(model: nn.Module, shapes: Any) -> list[ModuleCall | Op]:
    """A shape does not say whether the input is numbers or token ids, so both are tried."""
    floats = next((t.dtype for t in probe.state_of(model) if t.is_floating_point()), torch.get_default_dtype())
    has_embedding = any(isinstance(module, nn.Embedding | nn.EmbeddingBag) for module in model.modules())
    errors = []
    for dtype in (torch.long, floats) if has_embedding else (floats,):
        sample = _zeros(shapes, dtype)
        try:
            return graph.record(model, *probe.arguments(model, sample))
        except Exception as error:
            errors.append(error)
    errors[0].add_note(f"The input was zeros of shape {shapes}, batch included. For other input, pass sample_input.")
    raise errors[0]


def _zeros(shapes: Any, dtype: torch.dtype) -> Any:
    if isinstance(shapes, Tensor):
        return shapes
    if isinstance(shapes, Mapping):
        return {name: _zeros(shape, dtype) for name, shape in shapes.items()}
    if not isinstance(shapes, Sequence) or isinstance(shapes, str):
        raise SettingsError(f"input_shape must be sizes such as (1, 3, 32, 32), but has {shapes!r}")
    if all(isinstance(size, int) for size in shapes):
        return torch.zeros(tuple(shapes), dtype=dtype)
    return tuple(_zeros(shape, dtype) for shape in shapes)
