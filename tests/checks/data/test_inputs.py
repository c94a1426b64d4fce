"""The scale of the inputs, and what they say about the targets."""

import pytest
import torch
import torch.nn.functional as F
from checks.data.programs import Apply, alarms, blobs, loader, notes, only
from sklearn.datasets import load_digits
from torch import nn


def test_raw_pixels():
    x, y = blobs()
    pixels = (128 + 50 * x).clamp(0, 255)
    assert only("unscaled-input", loader(pixels, y)).where == ["batch[0]"]
    assert only("unscaled-input", loader(pixels, y), with_step=False).severity == "warning"
    cast = nn.Sequential(Apply(torch.Tensor.float), nn.Linear(12, 4))
    assert only("unscaled-input", loader(pixels.byte(), y), model=cast).where == ["batch[0]", "1"]
    assert "twice" in only("unscaled-input", loader(pixels / 255 / 255, y)).help
    assert notes(loader(pixels / 255, y)) == []


@pytest.mark.parametrize(
    "layers",
    [
        [Apply(lambda x: x / 255), nn.Linear(12, 4)],
        [Apply(torch.log1p), nn.Linear(12, 4)],
        [nn.BatchNorm1d(12), nn.Linear(12, 4)],
        [nn.Linear(12, 8), nn.LayerNorm(8), nn.Linear(8, 4)],
    ],
)
def test_models_that_normalise_inside(layers):
    x, y = blobs()
    assert alarms(loader((128 + 50 * x).clamp(0, 255), y), model=nn.Sequential(*layers)) == []


@pytest.mark.parametrize("with_step", [True, False])
def test_token_ids_and_masks_have_no_scale(with_step):
    _, y = blobs()
    ids = 1000 * y[:, None] + torch.randint(1000, (256, 6))
    rows = [{"ids": a, "mask": torch.ones(6), "label": b} for a, b in zip(ids, y, strict=True)]

    def step(model, b):
        return F.cross_entropy((model(b["ids"]) * b["mask"][..., None]).mean(1), b["label"])

    assert notes(loader(rows), model=nn.Embedding(4000, 4), step_fn=step, with_step=with_step) == []


def test_a_sentinel_is_extreme_and_a_heavy_tail_is_not():
    x, y = blobs(1000)
    assert alarms(loader(x * torch.rand(1000, 1) ** -1.0, y)) == []
    x[[5, 600], 2] = -9999
    assert only("extreme-sample", loader(x, y)).samples == [5, 600]
    assert alarms(loader(x, y), model=nn.Sequential(Apply(lambda x: x.clamp(-5, 5)), nn.Linear(12, 4))) == []


def test_validation_that_is_not_normalised():
    (x, y), (val_x, val_y) = blobs(), blobs(64, seed=1)
    assert only("validation-scale-differs", loader(x, y), loader(0.22 * val_x + 0.45, val_y))
    jittered = x * (0.5 + torch.rand(256, 1)) + 0.5 * torch.randn_like(x)
    assert notes(loader(jittered, y), loader(val_x, val_y)) == []


def test_constant_input():
    x, y = blobs()
    assert only("constant-input", loader(torch.zeros_like(x), y), loader(torch.zeros_like(x), y))
    assert only("constant-input", loader(x[:1].expand(256, 12), y))
    assert notes(loader(x * (torch.arange(12) > 3), y)) == []


def test_constant_target():
    x, y = blobs()
    assert only("constant-target", loader(x, y * 0)).where == ["batch[1]"]
    assert only("constant-target", loader(x, x[:1, :4].expand(256, 4)), loss_fn=F.mse_loss)
    assert alarms(loader(x, (torch.arange(256) == 9).long())) == []
    # An autoencoder trained on one class never reads the label.

    def step(model, batch):
        return F.mse_loss(model(batch[0]), batch[0])

    assert notes(loader(x, y * 0), model=nn.Linear(12, 12), step_fn=step) == []


def test_target_in_input():
    x, y = blobs()
    assert notes(loader(x, y)) == []
    x[:, 7] = (y - 1.5) / 1.1
    assert "batch[0][:, 7]" in only("target-in-input", loader(x, y)).message
    x[:, 7] += 0.05 * torch.randn(256)
    assert notes(loader(x, y)) == []


def test_forecast_whose_window_holds_its_target():
    torch.manual_seed(0)
    windows = (0.1 * torch.randn(300)).cumsum(0).unfold(0, 13, 1)
    program = {"model": nn.Linear(12, 1), "loss_fn": F.mse_loss}
    assert only("target-in-input", loader(windows[:, 1:], windows[:, -1:]), **program)
    assert notes(loader(windows[:, :-1], windows[:, -1:]), **program) == []
    program["model"] = nn.Sequential(nn.Flatten(), nn.Linear(12, 1))
    assert only("target-in-input", loader(windows[:, 1:, None], windows[:, -1:]), **program)
    assert notes(loader(windows[:, 1:, None], windows[:, 1:2]), **program) == []  # recalling the first value


def digits():
    data = load_digits()
    return torch.tensor(data.data, dtype=torch.float32) / 16, torch.tensor(data.target)


def topics():
    _, y = blobs(400)
    return torch.where(torch.rand(400, 20) < 0.6, 25 * y[:, None] + torch.randint(25, (400, 20)), 100), y


def tones():
    _, y = blobs(400)
    return torch.sin((0.4 + 0.5 * y[:, None]) * torch.arange(64) + 7 * torch.rand(400, 1)), y


@pytest.mark.parametrize("make", [blobs, lambda: blobs(classes=2), digits, topics, tones])
def test_labels_shuffled_apart_from_their_inputs(make):
    x, y = make()
    model = nn.Linear(x.shape[1], 10) if x.is_floating_point() else nn.EmbeddingBag(101, 4)
    assert notes(loader(x, y), model=model) == []
    assert only("no-signal", loader(x, y[torch.randperm(len(y))]), model=model)


def test_a_weak_signal_in_loose_groups_is_no_mismatch(monkeypatch):
    monkeypatch.setattr("trainkit.checks.data.signal._score", lambda *_: 5.7)
    monkeypatch.setattr("trainkit.checks.data.signal._tightness", lambda *_: 0.73)
    x, y = digits()
    assert notes(loader(x, y), model=nn.Linear(x.shape[1], 10)) == []


def parity():
    bits = torch.randint(2, (600, 12))
    return bits.float(), bits.sum(1) % 2


def sign_parity():
    x = torch.randn(600, 12)
    return x, (x[:, :4].prod(1) > 0).long()


def faint_beside_groups():
    x, _ = blobs(600, classes=2)
    x[:, 0] = torch.randn(600)
    return x, (x[:, 0] + torch.randn(600) > 0).long()


def same_or_different():
    x, group = blobs(1200, classes=2, width=6)
    return x.view(600, 12), (group[::2] == group[1::2]).long()


@pytest.mark.parametrize("make", [parity, sign_parity, faint_beside_groups, same_or_different])
def test_hard_tasks_raise_no_alarm(make):
    torch.manual_seed(0)
    assert alarms(loader(*make())) == []


@pytest.mark.parametrize("seed", range(3))
def test_modular_addition_raises_no_alarm(seed):
    torch.manual_seed(seed)
    pairs = torch.cartesian_prod(torch.arange(23), torch.arange(23))[torch.randperm(529)[:450]]
    y = pairs.sum(1) % 23
    assert alarms(loader(F.one_hot(pairs).flatten(1).float(), y), model=nn.Linear(46, 23)) == []
    assert alarms(loader(pairs, y), model=nn.EmbeddingBag(23, 23)) == []


def test_unrelated_targets_of_shapeless_inputs_are_only_noted():
    torch.manual_seed(0)
    x, program = torch.randn(300, 12), {"model": nn.Linear(12, 1), "loss_fn": F.mse_loss}
    assert notes(loader(x, torch.randn(300, 1)), **program) == ["no-signal"]
    assert notes(loader(x, x[:, :1] * x[:, 1:2]), **program) == []
