import itertools
from xml.etree import ElementTree

import pytest
import torch
from hypothesis import given, settings, strategies as st
from PIL import Image
from tools.models import Residual, deep, gpt2, mlp
from torch import nn

from trainkit import SettingsError, visualize_model
from trainkit.tools.graph import Edge
from trainkit.tools.layout import place


def arrows(diagram):
    names = [node.path or node.label for node in diagram.nodes]
    return {(names[edge.source], names[edge.target]) for edge in diagram.edges}


def test_a_skip_connection_starts_before_the_dropout():
    diagram = visualize_model(Residual(), input_shape=(2, 4))
    straight = set(itertools.pairwise(["x", "drop", "inner", "add", "head", "output"]))
    assert arrows(diagram) == straight | {("x", "add")}
    assert [node.shapes for node in diagram.nodes] == [[(2, 4)]] * 4 + [[(2, 3)]] * 2
    assert [line[:3] for line in str(diagram).splitlines()[4:]] == ["○  ", "├─●", "│ ●", "●─╯", "●  ", "●  "]


class Branches(nn.Module):
    def __init__(self):
        super().__init__()
        self.left, self.right, self.idle = nn.Linear(4, 2), nn.LazyLinear(3), nn.Linear(4, 1)
        self.gain = nn.Parameter(torch.ones(5))

    def forward(self, a, b):
        self.idle(a)
        assert a.isfinite().all()
        both = a.new_zeros(len(a), 5)
        both[:, :2] = self.left(a)
        both[:, 2:].copy_(self.right(b))
        return {"y": both * self.gain}


@pytest.mark.parametrize("shapes", [[(2, 4), (2, 7)], {"a": (2, 4), "b": (2, 7)}])
def test_branches_parameters_and_writes_to_slices(shapes):
    assert arrows(visualize_model(Branches(), shapes)) == {
        *[("a", "idle"), ("a", "left"), ("b", "right"), ("left", "assign"), ("right", "copy")],
        *[("assign", "index"), ("index", "copy"), ("assign", "copy")],
        *[("copy", "mul"), ("gain", "mul"), ("mul", "output['y']")],
    }


def test_a_deep_transformer_shows_one_block_and_folds_the_rest():
    diagram = visualize_model(gpt2(layers=6), (2, 5))  # token ids, although a shape does not say so
    (rest,) = [node for node in diagram.nodes if node.role == "repeat"]
    assert (rest.label, rest.path) == ("GPT2Block (5 more)", "transformer.h.1 … transformer.h.5")
    assert {("transformer.drop", "add"), ("transformer.wpe", "add")} <= arrows(diagram)
    assert ("transformer.wte", "lm_head") not in arrows(diagram)  # tied, but no data flows that way


def test_500_layers_make_five_nodes():
    nodes = visualize_model(deep(), (1, 4)).nodes
    assert [node.label for node in nodes] == ["input", "Linear", "ReLU", "Linear, ReLU (249 more)", "output"]
    assert sum(node.parameters for node in nodes) == 250 * 20


def test_depth_keeps_blocks_closed():
    diagram = visualize_model(nn.Sequential(Residual()), sample_input=torch.ones(2, 4), depth=1)
    assert [(node.label, node.parameters) for node in diagram.nodes[1:-1]] == [("Residual", 35)]


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_scripted_and_compiled_parts_stay_connected():
    model = nn.Sequential(torch.jit.script(nn.Linear(4, 4)), torch.compile(nn.Linear(4, 2), backend="eager"))
    assert arrows(visualize_model(model, (2, 4))) == set(itertools.pairwise(["input", "0", "1._orig_mod", "output"]))


def test_saves_pictures_and_text_in_which_names_stay_text(tmp_path):
    name = "<b>$\\frac$&"
    model = nn.Sequential()
    model.add_module(name, nn.Linear(4, 2))
    diagram = visualize_model(model, (2, 4))
    assert name in list(ElementTree.parse(diagram.save("model.svg")).getroot().itertext())
    assert name in list(ElementTree.fromstring(diagram._repr_html_()).itertext())
    assert name in diagram.save("model.txt").read_text()
    assert len(Image.open(diagram.save(tmp_path / "model.PNG")).getcolors(1 << 16)) > 10
    assert diagram.save("model.pdf").read_bytes().startswith(b"%PDF")
    with pytest.raises(SettingsError, match=r"use \.svg, \.png"):
        diagram.save("model.dot")


def test_bad_arguments_say_what_is_wrong():
    with pytest.raises(SettingsError, match="either input_shape"):
        visualize_model(mlp())
    with pytest.raises(SettingsError, match="but has None"):
        visualize_model(mlp(), (None, 4))
    with pytest.raises(RuntimeError, match=r"zeros of shape \(2, 9\), batch included"):
        visualize_model(mlp(), (2, 9))


@settings(max_examples=60)
@given(st.lists(st.integers(20, 200), min_size=1, max_size=12), st.data())
def test_no_box_overlaps_another_or_lies_on_a_long_edge(widths, data):
    pairs = list(itertools.combinations(range(len(widths)), 2))
    edges = [Edge(*pair) for pair in data.draw(st.lists(st.sampled_from(pairs), unique=True))] if pairs else []
    layout = place(widths, edges)
    rows, xs = layout.rows, layout.xs
    for a, b in pairs:
        assert rows[a] != rows[b] or abs(xs[a] - xs[b]) > (widths[a] + widths[b]) / 2
    for edge in edges:
        assert rows[edge.source] < rows[edge.target]
        for node in (node for node in xs if rows[edge.source] < rows[node] < rows[edge.target]):
            assert abs(layout.lanes[edge.source] - xs[node]) > widths[node] / 2


def test_experts_fold_although_each_gets_another_number_of_rows():
    class Experts(nn.ModuleList):
        def forward(self, x):
            for count, expert in enumerate(self, 1):
                x = x + expert(x[:count]).sum(0)
            return x

    diagram = visualize_model(Experts(nn.Linear(4, 4) for _ in range(20)), (20, 4))
    labels = ["x", "index", "Linear", "sum", "add", "Linear (19 more)", "output"]
    assert [node.label for node in diagram.nodes] == labels
