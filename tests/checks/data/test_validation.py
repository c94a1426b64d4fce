"""Named validation loaders, the metrics over them, and batches with no targets."""

import pytest
import torch
import torch.nn.functional as F
import torchmetrics
from checks.programs import alarms, blobs, loader, program, trainer
from sklearn.metrics import f1_score, log_loss

from trainkit.preflight.stages import run_preflight

STAGES = ["batch inspection", "verify_step", "data scan"]


@pytest.fixture
def data():
    torch.manual_seed(0)
    x, y = blobs(count=224)
    return (x[:128], y[:128]), (x[128:], y[128:])


def inspect(built, **config):
    report = run_preflight(trainer(built, **config)._session.step, only=STAGES)
    assert "could not run" not in str(report)
    return report


def ordered(x, y, batch_size=16):
    return loader((x, y), batch_size, shuffle=False)


def test_other_sets_may_differ_on_purpose(data):
    train, (x, y) = data
    for order in (["val", "far", "train"], ["train", "val", "far"]):
        loaders = {"val": ordered(x, y), "far": ordered(10 * x, y), "train": ordered(*train)}
        report = inspect(program(data=train, val_loader={name: loaders[name] for name in order}))
        assert alarms(report) == [] and {f.evidence["loader"] for f in report.findings} == {"far", "train"}
        assert set(report.stages[-1].details["coverage"]) == {"train", "val/val", "val/far", "val/train"}


def test_the_first_set_is_still_compared(data):
    train, (x, y) = data
    (finding,) = alarms(inspect(program(data=train, val_loader={"val": ordered(10 * x, y), "test": ordered(x, y)})))
    assert finding.code == "validation-scale-differs" and finding.message.startswith("val_loader['val']: ")


def test_faults_of_the_second_set(data):
    train, (x, y) = data
    for code, broken in (
        ("label-out-of-range", (x, y.index_fill(0, torch.tensor(70), 9))),
        ("exception", (x[:, :5], y)),
    ):
        (finding,) = alarms(inspect(program(data=train, val_loader={"val": ordered(x, y), "test": ordered(*broken)})))
        assert (finding.code, finding.severity, finding.evidence["loader"]) == (code, "error", "test")


def plain_step(model, batch):
    return {"loss": F.cross_entropy(model(batch[0]), batch[1]), "size": len(batch[0])}


def never_predicted(prediction, target):
    return 1 / int((prediction.max(1).values > 2).sum())


@pytest.mark.parametrize(
    ("arguments", "code"),
    [
        ({"step_fn": plain_step, "metrics": {"ce": F.cross_entropy}}, "no-prediction"),
        ({"metrics": {"f1": lambda p, t: f1_score(t, p, average="macro")}}, "metric-fails"),
        ({"metrics": {"top": torchmetrics.Accuracy("multiclass", num_classes=7)}}, "metric-fails"),
        ({"step_fn": plain_step, "config": {"best": {"metric": "val/sizes"}}}, "metric-not-given"),
        ({"metrics": {"top": torchmetrics.Accuracy("multiclass", num_classes=4)}}, None),
        ({"metrics": {"nll": lambda p, t: log_loss(t, p.softmax(1))}}, None),  # it needs every class
        ({"metrics": {"sure": never_predicted}}, None),
        ({"step_fn": plain_step, "config": {"best": {"metric": "val/ema/size"}, "ema": 0.9}}, None),
    ],
)
def test_metrics(data, arguments, code):
    train, (x, y) = data
    report = inspect(program(data=train, val_loader=ordered(x[y.argsort()], y.sort().values), **arguments))
    assert [(f.code, f.severity) for f in alarms(report)] == ([(code, "error")] if code else [])


def test_a_callback_may_add_the_metric_and_a_metric_keeps_its_state(data):
    class Adder:
        def on_validation(self, run, metrics):
            metrics["val/bleu"] = 1.0

    calls = []
    metrics = {"calls": lambda prediction, target: calls.append(1) or len(calls)}
    built = program(data=data[0], val_loader=ordered(*data[1]), metrics=metrics, callbacks=[Adder()])
    assert alarms(trainer(built, best={"metric": "val/bleu"}).preflight()) == [] and calls == []


@pytest.mark.parametrize("rows", [slice(0, 16), slice(112, 120)])
@pytest.mark.parametrize(
    ("config", "ok"), [({"accumulate": 2}, True), ({}, False), ({"accumulate": 2, "weighting": "batch"}, False)]
)
def test_a_training_batch_with_no_targets(data, rows, config, ok):
    x, y = (part[:120] for part in data[0])
    y[rows] = -100
    report = inspect(program(train_loader=ordered(x, y)), **config)
    assert [(f.code, f.severity) for f in report.findings] == [("all-targets-ignored", "info" if ok else "error")]


@pytest.mark.parametrize(("weighting", "severity"), [("count", "info"), ("batch", "error")])
def test_a_validation_batch_with_no_targets(data, weighting, severity):
    train, (x, y) = data
    y[:16] = -100
    report = inspect(program(data=train, val_loader=ordered(x, y)), weighting=weighting)
    assert [(f.code, f.severity) for f in report.findings] == [("all-targets-ignored", severity)]
