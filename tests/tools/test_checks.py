import math

import pytest
import torch
import torch.nn.functional as F
from tools.models import Detached, codes, dataset, loader, mlp, trainer
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import trainkit
from trainkit import (
    SettingsError,
    check_dead_neurons,
    check_flow,
    check_gradients,
    overfit,
    validate_data,
    validate_model,
    verify_step,
)

X, Y = dataset(64).tensors


def test_gradient_statistics_match_the_arithmetic():
    layer = nn.Linear(2, 1)
    layer.bias.requires_grad_(False)
    layer(torch.tensor([3.0, -4.0])).backward()
    result = check_gradients(layer)
    weight, bias = result.parameters
    assert (weight.mean, weight.min, weight.max, weight.norm) == pytest.approx((3.5, 3, 4, 5))
    assert (weight.status, bias.status, result.ok) == ("ok", "frozen", True)


@pytest.mark.parametrize(
    ("model", "factor", "expected"),
    [
        (mlp, 1, []),
        (Detached, 1, ["no-gradient"]),
        (mlp, math.nan, ["non-finite-gradient"]),
        (mlp, 1e-10, ["vanishing-gradient"]),
        (mlp, 1e6, ["exploding-gradient"]),
    ],
)
def test_gradients_are_judged(model, factor, expected):
    model = model()
    (factor * F.cross_entropy(model(X), Y)).backward()
    result = check_gradients(model)
    assert codes(result) == expected and result.ok == (not expected)


@pytest.mark.parametrize("inplace", [False, True])
def test_dead_units_are_counted_by_layer(inplace):
    model = mlp()
    model[1].inplace = inplace
    assert check_dead_neurons(model, X).ok
    model[0].bias.data[:12] = -100
    result = check_dead_neurons(model, X)
    assert [(layer.name, layer.dead, layer.units, layer.share) for layer in result.layers] == [("0", 12, 16, 0.75)]
    assert codes(result) == ["dead-units"] and "75%" in str(result)


def test_validate_model_finds_each_fault():
    healthy, spoiled, split, hiding = mlp(), mlp(), mlp(), mlp()
    healthy.register_buffer("mask", nn.Transformer.generate_square_subsequent_mask(3))
    spoiled[2].bias.data[0] = math.nan
    split[2].to("meta")
    hiding.extra = [nn.Linear(3, 3)]
    assert validate_model(healthy).ok and validate_model(nn.LazyLinear(2)).ok
    found = [(f.code, f.where) for model in (spoiled, split, hiding) for f in validate_model(model).findings]
    assert found == [
        ("non-finite-weights", ["2.bias"]),
        ("mixed-devices", ["2"]),
        ("unregistered-layer", ["extra"]),
    ]


def test_validate_data_names_the_sample():
    healthy = validate_data(DataLoader(dataset(64), 16, shuffle=True))
    assert healthy.ok and (healthy.scanned_samples, healthy.total_samples) == (64, 64)
    assert healthy.class_counts == {str(label): count for label, count in enumerate(Y.bincount().tolist())}
    x = X.clone()
    x[37, 1] = math.nan
    broken = validate_data(DataLoader(TensorDataset(x, Y), 16, shuffle=True))
    assert [(f.code, f.samples) for f in broken.findings] == [("non-finite-sample", [37])] and not broken.ok
    with pytest.raises(SettingsError, match="no batches"):
        validate_data([])


class TwoInputs(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.LazyLinear(3)

    def forward(self, a, b=0):
        return self.layer(a + b)


@pytest.mark.parametrize("x", [X, (X, X), {"b": X, "a": X}], ids=["tensor", "tuple", "dict"])
def test_a_sound_step_passes_every_phase(x):
    model = TwoInputs().eval()
    with torch.no_grad():
        result = verify_step(model, torch.optim.SGD(model.parameters(), 0.1), nn.CrossEntropyLoss(), x, Y)
    assert [(phase.name, phase.status) for phase in result.phases] == [
        (name, "passed") for name in ("forward", "loss", "backward", "update")
    ]
    assert result.ok and result.status == "passed" and "[64, 3]" in result.phases[0].summary
    assert model.layer.has_uninitialized_params()


@pytest.mark.parametrize(
    ("phase", "change"),
    [
        ("forward", {"x": X[:, :3]}),
        ("loss", {"y": Y + 1}),
        ("backward", {"loss_fn": lambda scores, y: F.cross_entropy(scores.detach(), y)}),
        ("update", {"optimizer": torch.optim.SGD(mlp().parameters(), 0.1)}),
    ],
)
def test_a_broken_step_fails_in_its_phase(phase, change):
    model = mlp()
    sound = {
        "optimizer": torch.optim.SGD(model.parameters(), 0.1),
        "loss_fn": F.cross_entropy,
        "x": X,
        "y": Y,
    }
    result = verify_step(model, **sound | change)
    assert [p.name for p in result.phases if p.status == "failed"] == [phase] and not result.ok


def test_check_flow_lists_what_gets_no_gradient():
    assert check_flow(trainer(mlp()), dataset()).ok
    result = check_flow(trainer(Detached()))
    assert result.without_gradient == ["encoder.weight", "encoder.bias"]
    assert codes(result) == ["graph-cut"] and "encoder" in result.findings[0].where


def test_a_healthy_model_overfits_and_the_sweep_plots():
    result = overfit(trainer(mlp(), lr=0.05))
    assert [(run.samples, run.batch_size) for run in result.runs] == [(n, 1) for n in (1, 2, 4, 8, 16)] + [(16, 16)]
    assert result.ok and {run.verdict for run in result.runs} == {"fits"}
    panels = [axes for axes in result.plot().axes if axes.lines]
    assert list(panels[0].lines[-1].get_ydata()) == pytest.approx(result.runs[0].curve) and len(panels) == 6


def test_a_model_that_ignores_its_input_does_not_overfit():
    model = mlp()
    model.register_forward_pre_hook(lambda module, args: args[0] * 0)
    result = overfit(trainer(model, lr=0.05))
    assert not result.ok and result.runs[-1].verdict != "fits"


def test_other_data_and_other_metrics():
    def step_fn(model, batch):
        return {"loss": F.cross_entropy(model(batch[0]), batch[1]), "mean input": batch[0].mean()}

    shifted = TensorDataset(X[:4] - X[:4].mean() + 0.5, Y[:4])
    result = overfit(trainer(mlp(), lr=0.05, step_fn=step_fn), shifted, metric="mean input")
    assert result.runs[-1].samples == 4 and result.runs[-1].curve[-1] == pytest.approx(0.5)
    result = overfit(trainer(mlp(), lr=0.05), loader(4), metric="accuracy")
    assert result.runs[-1].curve[-1] == 1.0 and result.plot().axes[0].get_ylabel() == "accuracy"


@pytest.mark.parametrize("tool", [overfit, check_flow])
def test_a_step_that_fails_is_reported_and_never_passes(tool):
    result = tool(trainer(nn.Linear(5, 3)))
    assert not result.ok and result.status == "failed" and "cannot be multiplied" in str(result)
    with pytest.raises(SettingsError, match="no batches"):
        tool(trainer(mlp()), [])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"metric": "f1"}, "loss and accuracy"),
        ({"epochs": 0}, "epochs must be"),
        ({"data": 3}, "dataset or a loader"),
    ],
)
def test_overfit_refuses_bad_arguments(options, message):
    with pytest.raises(SettingsError, match=message):
        overfit(trainer(mlp()), **options)


def test_preflight_is_a_pytest_assertion_that_writes_nothing(tmp_path):
    def debugged(model):
        optimizer = torch.optim.Adam(model.parameters(), 0.05)
        return trainkit.DebugTrainer(model, optimizer, loader(shuffle=True), F.cross_entropy)

    assert debugged(mlp()).preflight().ok
    with pytest.raises(AssertionError, match=r"label-out-of-range.*label"):
        assert debugged(nn.Linear(4, 2)).preflight().ok
    assert not list(tmp_path.iterdir())


def sgd_step(model):
    return verify_step(model, torch.optim.SGD(model.parameters(), 0.1), F.cross_entropy, X, Y)


def test_a_step_that_trains_only_part_of_the_model_is_flagged():
    result = sgd_step(Detached())
    assert [phase.status for phase in result.phases] == ["passed", "passed", "warning", "passed"]
    assert codes(result) == ["graph-cut"] and result.status == "warning"


def test_verify_step_works_wherever_a_loop_calls_it():
    model, twin = mlp(), mlp()
    loss = model(X).sum()
    with torch.inference_mode():
        assert sgd_step(model).ok
    loss.backward()
    twin(X).sum().backward()
    assert torch.equal(model[0].weight.grad, twin[0].weight.grad)


def test_a_model_without_values_is_refused():
    with pytest.raises(SettingsError, match="meta device"):
        sgd_step(mlp().to("meta"))
    with pytest.raises(SettingsError, match="meta device"):
        check_dead_neurons(mlp().to("meta"), X)


def test_a_dataset_need_not_inherit_from_torch_and_gets_the_trainers_collate_fn():
    class Rows:  # as a Hugging Face dataset is
        def __len__(self):
            return 4

        def __getitem__(self, index):
            return {"features": X[index], "class": Y[index]}

        def __iter__(self):
            return map(self.__getitem__, range(4))

    def collate(rows):
        return torch.stack([row["features"] for row in rows]), torch.stack([row["class"] for row in rows])

    result = check_flow(trainer(mlp(), DataLoader(Rows(), 2, collate_fn=collate)), Rows())
    assert result.status == "passed" and len(result.parameters) == 4
