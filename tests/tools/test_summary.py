import pytest
import torch
from tools.models import Residual, codes, deep, gpt2, mlp
from torch import nn

from trainkit import SettingsError, summary


def test_counts_match_the_arithmetic():
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.Flatten(), nn.Linear(8 * 4 * 4, 2))
    model[0].requires_grad_(False)
    result = summary(model, torch.zeros(1, 3, 6, 6))
    conv, norm, linear = 8 * 3 * 9 + 8, 2 * 8, 128 * 2 + 2
    assert [layer.parameters for layer in result.layers] == [conv, norm, 0, linear]
    assert [layer.output_shapes for layer in result.layers] == [[(1, 8, 4, 4)]] * 2 + [[(1, 128)], [(1, 2)]]
    assert (result.total_parameters, result.frozen_parameters) == (conv + norm + linear, conv)
    assert result.trainable_parameters == norm + linear
    assert (result.parameter_bytes, result.buffer_bytes) == (4 * (conv + norm + linear), 4 * 16 + 8)
    assert (result.devices, result.dtypes, result.ok) == (["cpu"], ["float32"], True)


def test_tied_weights_count_once_in_a_real_transformer():
    model = gpt2()
    result = summary(model, {"input_ids": torch.zeros(2, 5, dtype=torch.long)})
    assert result.total_parameters == model.num_parameters() == sum(row.parameters for row in result.layers)
    head = result.layers[-1]
    assert (head.name, head.parameters, head.tied_to) == ("lm_head", 0, "transformer.wte")
    assert result.output_shapes == [(2, 5, 20)]


def test_a_layer_with_parts_is_one_row():
    attention, normed = nn.MultiheadAttention(4, 2), nn.utils.parametrizations.weight_norm(nn.Linear(4, 3))
    result = summary(nn.ModuleDict({"attention": attention, "normed": normed}))
    assert [(row.name, row.parameters) for row in result.layers] == [("attention", 80), ("normed", 18)]


def test_lazy_layers_are_counted_with_an_input_and_stay_lazy():
    model = nn.Sequential(nn.LazyLinear(5), nn.LazyBatchNorm1d())
    assert [layer.lazy for layer in summary(model).layers] == [True, True]
    assert summary(model, torch.zeros(2, 3)).total_parameters == 3 * 5 + 5 + 2 * 5
    assert model(torch.zeros(2, 7)).shape == (2, 5)  # another width, so nothing was fixed


def test_a_compiled_model_that_has_run_keeps_its_own_names():
    compiled = torch.compile(mlp(), backend="eager")
    compiled(torch.zeros(2, 4))
    result = summary(compiled, torch.zeros(2, 4))
    assert {row.name: row.output_shapes for row in result.layers} == {
        "0": [(2, 16)],
        "1": [(2, 16)],
        "2": [(2, 3)],
    }


class Pair(nn.Module):
    def forward(self, a, b):
        return {"sum": a + b, "both": (a, b[0])}


class Whole(nn.Module):
    def forward(self, batch):
        return Pair()(**batch) if isinstance(batch, dict) else Pair()(*batch)


@pytest.mark.parametrize("model", [Pair(), Whole()])
@pytest.mark.parametrize("sample", [(torch.ones(2, 3),) * 2, {"a": torch.ones(2, 3), "b": torch.ones(2, 3)}])
def test_tuples_and_dicts_are_spread_only_if_forward_takes_them_so(model, sample):
    assert summary(model, sample).output_shapes == [(2, 3), (2, 3), (3,)]


def test_the_input_is_moved_to_the_model_and_never_changed():
    x = -torch.ones(2, 4)
    summary(nn.Sequential(nn.ReLU(inplace=True), mlp()), x)
    assert x.eq(-1).all()
    assert summary(mlp().to("meta"), x).output_shapes == [(2, 3)]


def test_all_frozen_is_flagged_and_partly_frozen_is_not():
    model = mlp().requires_grad_(False)
    assert codes(summary(model)) == ["all-frozen"]
    model[2].requires_grad_()
    assert summary(model).ok and summary(nn.ReLU()).ok


@pytest.mark.parametrize("device", ["meta", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_split_model_is_explained_instead_of_raising(device):
    model = Residual()
    model.head.to(device)
    (finding,) = summary(model, torch.zeros(2, 4)).findings
    assert (finding.code, finding.severity, finding.where) == ("mixed-devices", "warning", ["head"])


def test_a_scalar_buffer_on_the_cpu_is_no_split():
    model = mlp().to("meta")
    model.register_buffer("temperature", torch.tensor(2.0))
    assert summary(model).ok


def test_500_layers_print_as_one_block_and_its_repeats():
    result = summary(deep(), torch.zeros(1, 4))
    assert len(result.layers) == 500 and len(str(result).splitlines()) < 15
    assert "4,980  the 2 rows above, 249 more times" in str(result)


def test_something_else_than_a_model_is_refused():
    with pytest.raises(SettingsError, match=r"must be an nn\.Module, not OrderedDict"):
        summary(mlp().state_dict())


def test_a_shape_in_place_of_an_input_is_refused():
    with pytest.raises(SettingsError, match=r"try torch\.randn\(2, 4\)"):
        summary(mlp(), (2, 4))
