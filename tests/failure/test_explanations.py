"""What a failure's finding says, through the Python API."""

import json
import math
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from helpers import assert_identical, linear
from torch import nn
from torch.utils.data import DataLoader, Dataset, IterableDataset, Subset, TensorDataset

from trainkit import TrainingFailure
from trainkit.failure.differences import RecentSteps, climb, lr_jump
from trainkit.storage import store


def cause_of(trainer):
    with pytest.raises(TrainingFailure) as raised:
        trainer.fit()
    [finding] = raised.value.findings
    return finding


def points(row=None, value=math.nan, column=0):
    x = torch.randn(24, 4, generator=torch.Generator().manual_seed(1))
    if row is not None:
        x[row, column] = value
    return x


def test_the_bundle_holds_the_state_before_the_step_and_the_model_is_left_so():
    def model():
        torch.manual_seed(0)
        return nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 3))

    before = linear(points(), model=model(), config={"max_steps": 2})
    before.fit()
    failing = linear(points(9), model=model(), config={"run_dir": "run"})

    with pytest.raises(TrainingFailure) as raised:
        failing.fit()

    assert isinstance(raised.value.__cause__, FloatingPointError)
    assert_identical(failing.model.state_dict(), before.model.state_dict())
    assert_identical(store.read(Path("run/failures/step-3"))["model"], dict(before.model.state_dict()))
    summary = json.loads(Path("run/failures/step-3/failure.json").read_text())
    assert summary["batches"][0]["indices"] == [8, 9, 10, 11]
    assert [row["step"] for row in summary["recent_metrics"]] == [1, 2]
    assert summary["versions"]["torch"].startswith(torch.__version__[:4])


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.head = nn.Linear(4, 3)
        self.register_buffer("causal", torch.full((4, 4), -math.inf).triu(1))

    def forward(self, x):
        scores = x[:, :, None] * x[:, None, :] + self.causal
        scores = scores.masked_fill((x > 100)[:, None, :], -math.inf)
        mixed = (scores.softmax(-1) @ x[:, :, None]).squeeze(-1)
        return self.head(mixed + torch.log(x + 50))


def test_a_mask_is_not_blamed_for_a_nan_made_elsewhere():
    cause = cause_of(linear(points(9, -60.0), model=Attention()))
    assert (cause.code, cause.samples, cause.evidence["operation"]) == ("non-finite-loss", [9], "log")
    assert "mask" not in cause.evidence


def test_a_fully_masked_row_is_blamed_on_the_softmax():
    cause = cause_of(linear(points(9, 200.0), model=Attention()))
    assert (cause.samples, cause.evidence["operation"]) == ([9], "softmax")
    assert "mask" in cause.evidence


def test_a_nan_hidden_by_where_is_traced_from_backward_to_its_forward_line():
    def step_fn(model, batch):
        x, y = batch
        scaled = model.bias[0].exp() * (x + 50)
        return F.cross_entropy(model(torch.where(scaled > 0, scaled.sqrt(), 0.0)), y)

    cause = cause_of(linear(points(5, -60.0), step_fn=step_fn))
    assert (cause.code, cause.samples, cause.evidence["operation"]) == ("non-finite-gradient", [5], "sqrt")
    assert "torch.where" in cause.evidence["line"]


def test_samples_that_fail_only_together_are_both_named():
    x = points()
    x[10] = x[13]

    def step_fn(model, batch):
        z = model(batch[0])
        first, second = torch.triu_indices(len(z), len(z), 1)
        return (z[first] - z[second]).pow(2).sum(1).sqrt().sum() + z.sum()

    assert cause_of(linear(x, step_fn=step_fn, batch_size=8)).samples == [10, 13]


def test_no_sample_is_blamed_for_a_bug_that_every_batch_meets():
    cause = cause_of(linear(model=nn.Sequential(nn.Linear(4, 5), nn.Linear(6, 3))))
    assert (cause.samples, cause.where[0]) == ([], "1")
    assert cause.evidence["blame"].startswith("no sample is to blame")
    assert "float32[4, 5]" in cause.evidence["inputs"]


def test_an_error_in_backward_leads_to_the_forward_line():
    def step_fn(model, batch):
        saved = model(batch[0]).sigmoid()
        return saved.add_(1).sum()

    cause = cause_of(linear(step_fn=step_fn))
    assert "modified by an inplace operation" in cause.message
    assert cause.evidence["line"] == "saved = model(batch[0]).sigmoid()"


class Texts(Dataset):
    def __init__(self, long=None, unknown=None):
        self.rows = [torch.arange(20 if index == long else 3 + index % 3) % 9 for index in range(40)]
        if unknown is not None:
            self.rows[unknown][0] = 12

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return self.rows[index]


def text_trainer(texts):
    model = nn.ModuleDict({"words": nn.Embedding(10, 2), "places": nn.Embedding(8, 2)})
    loader = DataLoader(texts, 4, collate_fn=lambda rows: {"ids": nn.utils.rnn.pad_sequence(rows, True)})

    def step_fn(model, batch):
        ids = batch.pop("ids")
        return (model.words(ids) + model.places.weight[: ids.shape[1]]).mean()

    return linear(model=model, train_loader=loader, step_fn=step_fn)


def test_a_long_sample_is_found_although_padding_spreads_its_length():
    cause = cause_of(text_trainer(Texts(long=30)))
    assert cause.samples == [30]
    assert "batch['ids'] has an unusual length: shape [4, 20]" in cause.evidence["different"]


def test_an_unknown_token_is_named():
    cause = cause_of(text_trainer(Texts(unknown=17)))
    assert (cause.code, cause.samples, cause.where[:2]) == (
        "index-out-of-range",
        [17],
        ["batch['ids']", "words"],
    )


def test_a_batch_that_the_step_changed_in_place_is_saved_as_it_was_loaded():
    def step_fn(model, batch):
        return F.cross_entropy(model(batch[0].add_(50).log()), batch[1])

    trainer = linear(points(9, -60.0), step_fn=step_fn, config={"run_dir": "run"})
    assert cause_of(trainer).samples == [9]
    assert trainer.replay("run").reproduced


def test_a_file_is_found_through_a_subset_and_a_root():
    class Files(TensorDataset):
        def __init__(self):
            super().__init__(points(9), torch.zeros(24, dtype=torch.long))
            self.root, self.samples = "data", [(f"{index}.bin", 0) for index in range(24)]

    Path("data").mkdir()
    Path("data/9.bin").touch()
    cause = cause_of(linear(train_loader=DataLoader(Subset(Files(), range(5, 24)), 4)))
    assert (cause.samples, cause.evidence["file"]) == ([4], "data/9.bin")


def test_a_stream_names_the_row_and_the_batch():
    class Rows(IterableDataset):
        def __iter__(self):
            return ((row, 0) for row in points(9))

    trainer = linear(train_loader=DataLoader(Rows(), 4), config={"run_dir": "run"})
    assert cause_of(trainer).message.startswith("Row 1 of the stream's batch 2 has NaN")
    assert trainer.replay("run", refetch=True).reproduced


def test_a_failure_in_validation_is_named_and_replayed():
    val = DataLoader(TensorDataset(points(6), torch.zeros(24, dtype=torch.long)), 4)
    trainer = linear(val_loader=val, config={"run_dir": "run"})
    cause = cause_of(trainer)
    assert (cause.step, cause.message[:27]) == (6, "Validation sample 6 has NaN")
    assert trainer.replay("run").findings[0].message == cause.message


def test_an_update_that_spoils_the_weights_is_replayed_from_a_checkpoint():
    def build(eps, **config):
        x = points()
        x[:, 0] = 0  # so that Adam divides 0 by 0
        model = nn.Linear(4, 3)
        return linear(x, model=model, optimizer=torch.optim.Adam(model.parameters(), eps=eps), config=config)

    cause = cause_of(build(0, run_dir="run", checkpoint={"every": 1}))
    assert (cause.code, cause.where) == ("non-finite-weights", ["weight"])
    assert not list(Path("run").glob("checkpoints/step-*"))

    cause = cause_of(build(0, run_dir="unsaved"))
    replayed = build(0).replay("unsaved")
    assert (cause.code, replayed.step, replayed.findings[0].code) == ("non-finite-weights", 1, cause.code)
    assert build(1e-8).replay("unsaved").ok


def test_an_error_in_the_scheduler_blames_no_sample():
    model = nn.Linear(4, 3)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=4)
    trainer = linear(model=model, optimizer=optimizer, scheduler=scheduler, config={"run_dir": "run"})
    cause = cause_of(trainer)
    assert (cause.step, cause.samples, cause.message[:28]) == (5, [], "The update raised ValueError")
    assert trainer.replay("run").reproduced


def test_an_error_in_a_callback_keeps_the_run():
    class Broken:
        def on_step(self, run, metrics):
            return 1 / (3 - run.step)

    cause = cause_of(linear(callbacks=[Broken()], config={"run_dir": "run"}))
    assert cause.message.startswith("A callback raised ZeroDivisionError")

    resumed, straight = linear(config={"resume": "run/failures/step-3"}), linear()
    resumed.fit()
    straight.fit()
    assert_identical(resumed.model.state_dict(), straight.model.state_dict())


def test_a_failure_that_cannot_be_saved_is_still_raised_and_explained():
    class InTheWay:
        def on_start(self, run):
            (run.run_dir / "failures").touch()

    cause = cause_of(linear(points(9), callbacks=[InTheWay()]))
    assert (cause.samples, "not saved" in cause.evidence) == ([9], True)


def test_replay_leaves_the_trainer_as_it_was():
    cause_of(linear(points(9), config={"run_dir": "run", "seed": 5}))
    trainer, untouched = linear(points()), linear(points())
    state = torch.get_rng_state()

    assert trainer.replay("run").reproduced
    assert trainer.replay("run", refetch=True).ok

    assert_identical(torch.get_rng_state(), state)
    trainer.fit()
    untouched.fit()
    assert_identical(trainer.model.state_dict(), untouched.model.state_dict())


def test_fp16_overflow_is_no_failure():
    trainer = linear(points() * 300, config={"precision": "fp16", "max_steps": 6})
    trainer.fit()
    assert trainer._session.step.scaler.get_scale() < 65536
    assert (len(trainer.history), trainer.findings) == (6, [])


def test_anomaly_mode_is_a_switch():
    def step_fn(model, batch):
        return (model(batch[0]) * 0).sqrt().sum()

    with pytest.warns(UserWarning, match="Error detected in"):
        cause = cause_of(linear(step_fn=step_fn, config={"detect_anomaly": True}))
    assert "returned nan values" in cause.message
    assert not torch.is_anomaly_enabled()


def past(norms, rates=None):
    rates = rates or [0.1] * len(norms)
    return RecentSteps(
        [{"step": i + 1, "grad_norm": norms[i], "lr": rates[i]} for i in range(len(norms))], lr=rates[-1]
    )


def test_a_climb_is_dated_and_noise_is_no_climb():
    noise = torch.randn(300, generator=torch.Generator().manual_seed(0)).mul(0.5).exp().tolist()
    assert climb(past(noise)) is None
    assert climb(past([value * 0.97**step for step, value in enumerate(noise)])) is None
    assert 240 <= climb(past([value * 1.3 ** max(0, step - 250) for step, value in enumerate(noise)])).step <= 256


def test_a_jump_of_the_rate_is_dated_and_a_warm_up_is_no_jump():
    assert lr_jump(past([1] * 10, [1e-9] + [step * 1e-3 for step in range(1, 10)])) is None
    assert lr_jump(past([1] * 10, [1e-3] * 7 + [0.1] * 3)).endswith("from 0.001 to 0.1 at step 8")


class Reshaping(nn.Module):
    def __init__(self, flatten):
        super().__init__()
        self.flatten, self.head = flatten, nn.Linear(4, 3)

    def forward(self, x):
        return self.head(self.flatten(x))


@pytest.mark.parametrize(
    ("flatten", "operation"),
    [
        (lambda x: x.view(4, -1), "view"),
        (lambda x: torch.reshape(x, (4, -1)), "reshape"),
        (lambda x: x.T.reshape(-1, 4).T, "reshape"),
        (lambda x: x.view(-1, 4) + torch.zeros(4, 4), "add"),  # this view's 4 is the width
    ],
)
def test_a_short_batch_is_blamed_on_the_line_that_has_the_full_size(flatten, operation):
    cause = cause_of(linear(points()[:22], model=Reshaping(flatten)))
    assert (cause.code, cause.evidence["operation"]) == ("short-last-batch", operation)
    assert cause.evidence["line"].startswith("(lambda x:")


def test_an_exception_after_a_runaway_loss_blames_no_sample():
    def loss(z, y):
        torch.distributions.Normal(0.0, (-z.abs()).exp(), validate_args=True)  # raises once the scale underflows
        return F.cross_entropy(z, y) - z.square().mean()

    torch.manual_seed(0)
    cause = cause_of(linear(model=nn.Linear(4, 3).double(), x=points().double(), loss_fn=loss, config={"epochs": 99}))
    assert (cause.code, cause.samples) == ("divergence", [])
    assert "fell without bound" in cause.message and "wrong sign" in cause.help


def test_a_bad_sample_that_comes_during_a_climb_is_still_named():
    def loss(z, y):
        assert not (y == 2).any()
        return -z.square().mean()

    y = torch.zeros(320).long().index_fill(0, torch.tensor(317), 2)
    cause = cause_of(linear(torch.ones(320, 4), y, loss_fn=loss))
    assert (cause.code, cause.samples) == ("exception", [317])
    assert "climbing" in cause.evidence["different"]


def test_a_run_whose_every_step_is_skipped_fails():
    cause = cause_of(linear(points() * math.nan, config={"on_failure": "skip"}))
    assert cause.message == "Every step was skipped, so the model has not been trained."


@pytest.mark.parametrize(("x", "label", "skips"), [(points(1), 0, True), (points(), 7, False)])
def test_skipping_is_offered_only_for_a_validation_failure_that_it_would_skip(x, label, skips):
    val = DataLoader(TensorDataset(x, torch.zeros(24).long().index_fill(0, torch.tensor(1), label)), 4)
    cause = cause_of(linear(val_loader=val))
    assert (cause.samples, "on_failure" in cause.evidence["continue"]) == ([1], skips)
