"""One bug gives one finding, and two bugs give two."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from checks.programs import Net, alarms, blobs, loader, preflight, program, stage, trainer
from helpers import assert_identical, sampled
from torch import nn

from trainkit import DebugTrainer, Trainer

# The mechanisms of tests/cases, in a form that can be combined, each with the code that names it.
BUGS = {
    "wrong_width": "exception",
    "raw_clinical_features": "unscaled-input",
    "silent_clip_peak_normalised": "non-finite-sample",
    "added_rows_labelled_minus_one": "label-out-of-range",
    "class_sorted_without_shuffle": "sorted-by-class",
    "validation_overlaps_training": "validation-overlap",
    "softmax_before_cross_entropy": "activation-twice",
    "relu_on_logits": "activation-on-logits",
    "detached_features": "graph-cut",
    "layers_in_plain_list": "unregistered-layer",
    "embedding_resized_after_optimizer": "stale-optimizer",
    "copy_pasted_norm_leaves_others_unused": "unused-parameters",
    "functional_dropout_stays_on": "dropout-in-eval",
    "pairwise_distance_sqrt_of_zero": "non-finite-gradient",
    "hard_coded_batch_size": "short-last-batch",
    "weight_decay_far_too_large": "weight-decay-too-high",
    "transformer_learning_rate_too_high": "learning-rate-too-high",
    "epoch_schedule_stepped_per_batch": "schedule-decays-early",
}


def build(*bugs):
    has = set(bugs).__contains__
    torch.manual_seed(0)
    x, y = blobs(count=330)
    if has("raw_clinical_features"):
        x = 300 * x + 1000
    (x, val_x), (y, val_y) = x.split([266, 64]), y.split([266, 64])
    if has("validation_overlaps_training"):
        val_x, val_y = x[100:164].clone(), y[100:164].clone()
    if has("silent_clip_peak_normalised"):
        x[5:25:4] = torch.nan
    if has("added_rows_labelled_minus_one"):
        y[40:60:4] = -1
    order = y.argsort(stable=True) if has("class_sorted_without_shuffle") else torch.arange(len(y))

    def forward(m, x):
        h = m.first(x).tanh()
        h = h.detach() if has("detached_features") else h
        h = m.second[0](h).relu()
        h = F.dropout(h, 0.1, training=m.training or has("functional_dropout_stays_on"))
        scores = m.head(h) + (torch.zeros(16, 1) if has("hard_coded_batch_size") else 0)
        if has("pairwise_distance_sqrt_of_zero"):
            scores = scores + (h - h).square().sum(1, keepdim=True).sqrt()
        scores = scores.softmax(1) if has("softmax_before_cross_entropy") else scores
        return scores.relu() if has("relu_on_logits") else scores

    second = [nn.Linear(24 if has("wrong_width") else 32, 32)]
    second = second if has("layers_in_plain_list") else nn.ModuleList(second)
    model = Net(forward, first=nn.Linear(8, 32), second=second, head=nn.Linear(32, 4))
    if has("copy_pasted_norm_leaves_others_unused"):
        model.norm = nn.LayerNorm(32)
    rate = 30.0 if has("transformer_learning_rate_too_high") else 0.01
    optimizer = torch.optim.Adam(model.parameters(), rate, weight_decay=50.0 * has("weight_decay_far_too_large"))
    if has("embedding_resized_after_optimizer"):
        model.head = nn.Linear(32, 4)
    decay = 0.5 if has("epoch_schedule_stepped_per_batch") else 1.0
    return program(
        model,
        optimizer=optimizer,
        scheduler=torch.optim.lr_scheduler.ExponentialLR(optimizer, decay),
        train_loader=loader((x[order], y[order]), shuffle=not has("class_sorted_without_shuffle")),
        val_loader=loader((val_x, val_y)),
    )


def codes(*bugs, **checks):
    return sorted(finding.code for finding in alarms(preflight(build(*bugs), checks=checks)))


# With these no step runs, so only the checks that need none can find a second bug.
STOPS_THE_STEP = {"wrong_width", "pairwise_distance_sqrt_of_zero"}
NEEDS_NO_STEP = {*list(BUGS)[1:6], "epoch_schedule_stepped_per_batch"}
# A rate counts as too high only if the model learns nothing at it, and fits at a lower one. Beside most other
# bugs the sweep sees neither, so there is no second finding to rank.
RATE = "transformer_learning_rate_too_high"
TWO_ACTIVATIONS = {"softmax_before_cross_entropy", "relu_on_logits"}  # the ReLU of a probability does nothing
PAIRS = [
    pair
    for pair in itertools.combinations(BUGS, 2)
    if RATE not in pair and set(pair) != TWO_ACTIVATIONS
    if STOPS_THE_STEP.isdisjoint(pair) or not NEEDS_NO_STEP.isdisjoint(pair)
]
PAIRS += [("softmax_before_cross_entropy", RATE), ("silent_clip_peak_normalised", RATE)]


def test_no_bug_gives_no_finding():
    assert codes() == []


@pytest.mark.parametrize("bug", BUGS)
def test_one_bug_gives_one_finding(bug):
    assert codes(bug) == [BUGS[bug]]


@pytest.mark.slow
@pytest.mark.parametrize("pair", sampled(PAIRS, 24), ids="+".join)
def test_two_bugs_give_two_findings(pair):
    assert codes(*pair) == sorted(BUGS[bug] for bug in pair)


@pytest.mark.parametrize("ignore", [[], ["unscaled-input"]])
def test_a_crash_is_not_hidden_by_an_unrelated_warning(ignore):
    report = preflight(build("wrong_width", "raw_clinical_features"), checks={"ignore": ignore})
    expected = [("exception", "error"), ("unscaled-input", "warning")][: 2 - len(ignore)]
    assert [(finding.code, finding.severity) for finding in alarms(report)] == expected and not report.ok


def overflowing():
    """Here the raw inputs really are why the step fails."""
    x, y = blobs()
    return program(
        Net(lambda m, x: m.head(m.first(x).exp()), first=nn.Linear(8, 8), head=nn.Linear(8, 4)), (500 * x, y)
    )


def test_a_cause_that_its_cure_proves_takes_the_crash_s_place_and_severity():
    report = preflight(overflowing())
    assert [(finding.code, finding.severity) for finding in alarms(report)] == [("unscaled-input", "error")]
    assert "see unscaled-input" in stage(report, "verify_step").summary


def test_silencing_a_cause_brings_back_its_symptoms():
    report = preflight(overflowing(), checks={"ignore": ["unscaled-input"]})
    assert [finding.code for finding in alarms(report)] == ["non-finite-loss"] and not report.ok
    assert codes("raw_clinical_features", ignore=["unscaled-input"]) == ["saturated-units"]


def test_a_step_that_cannot_run_is_an_error_even_if_its_cause_is_silenced():
    x, y = blobs()
    report = preflight(program(data=(x, y + 4)), checks={"ignore": ["label-out-of-range"]})
    assert [finding.code for finding in alarms(report)] == ["exception"] and not report.ok


def test_trying_cures_leaves_no_trace():
    def weights(kind):
        torch.manual_seed(0)
        run = trainer(
            build("softmax_before_cross_entropy", "embedding_resized_after_optimizer", RATE), kind, max_steps=5
        )
        run.fit()
        return run.model.state_dict()

    assert_identical(weights(DebugTrainer), weights(Trainer))


def house_prices():
    x = torch.rand(128, 3) * torch.tensor([3000.0, 5, 100]) + torch.tensor([500.0, 1, 1900])
    model = nn.Sequential(nn.Linear(3, 16), nn.ReLU(), nn.Linear(16, 1))
    data = x, x @ torch.tensor([[100.0], [5000], [10]])
    return program(model, data, optimizer=torch.optim.SGD(model.parameters(), 0.01), loss_fn=F.mse_loss)


def raw_bytes():
    x, model = torch.randint(256, (128, 100), dtype=torch.uint8), nn.Linear(100, 4)
    nn.init.normal_(model.weight, 0, 0.3)

    def step(model, batch):
        return -model(batch[0].float()).softmax(1).log().gather(1, batch[1][:, None]).mean()

    return program(model, (x, x[:, :4].argmax(1)), step_fn=step, loss_fn=None)


def all_zero(norm):
    model = nn.Sequential(nn.Linear(8, 16), norm(16), nn.ReLU(), nn.Linear(16, 4))
    for parameter in model.parameters():
        nn.init.zeros_(parameter)
    return program(model)


@pytest.mark.parametrize(
    ("make", "code"),
    [
        (house_prices, "unscaled-input"),
        (raw_bytes, "unscaled-input"),
        (lambda: all_zero(nn.BatchNorm1d), "symmetric-init"),
        (lambda: all_zero(nn.LayerNorm), "symmetric-init"),
    ],
)
def test_a_cure_undoes_the_whole_bug(make, code):
    torch.manual_seed(0)
    assert [finding.code for finding in alarms(preflight(make()))] == [code]


def test_skipping_does_not_excuse_a_step_that_never_runs():
    x, y = blobs()
    report = preflight(program(data=(x * torch.nan, y)), on_failure="skip", checks={"ignore": ["non-finite-sample"]})
    assert not report.ok


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize(("width", "expected"), [(9, []), (7, ["exception"])])
def test_a_scripted_model_is_checked_too(width, expected):
    model = torch.jit.script(nn.Sequential(nn.Linear(8, 9), nn.ReLU(), nn.Linear(width, 4)))
    assert [finding.code for finding in alarms(preflight(program(model)))] == expected
