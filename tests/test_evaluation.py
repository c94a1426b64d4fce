"""Metrics over a whole set, named validation sets, `evaluate` and `predict`."""

import itertools
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from helpers import assert_identical, assert_same_run, findings, linear
from processes import on_ranks
from sklearn.metrics import f1_score, roc_auc_score
from torch import nn
from torch.optim.lr_scheduler import ReduceLROnPlateau
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

from trainkit import SettingsError, TrainingFailure

X = torch.randn(23, 4, generator=torch.Generator().manual_seed(1))
Y = X[:, :3].argmax(1)


def rows(count=23, size=5):
    return DataLoader(TensorDataset(X[:count], Y[:count]), size)


def f1(prediction, target):
    return f1_score(target, prediction.argmax(1), average="macro")


def order(prediction, target):
    return target.double() @ torch.arange(len(target)).double()


def torchmetrics():
    from torchmetrics import MetricCollection, classification as c, wrappers

    return {
        "auroc": c.MulticlassAUROC(3),
        "recall": c.MulticlassRecall(3, average=None),
        "by_class": wrappers.ClasswiseWrapper(c.MulticlassRecall(3, average=None), labels=list("abc"), prefix="of_"),
        "both": MetricCollection({"f1": c.MulticlassF1Score(3), "right": c.MulticlassAccuracy(3, average="micro")}),
    }


def scores_on(count):
    trainer = linear(val_loader=rows(count), metrics={"f1": f1, "order": order} | torchmetrics())
    found, scores, y = trainer.evaluate(), trainer.model(X[:count]).detach(), Y[:count]
    recalls = [(scores.argmax(1)[y == label] == label).float().mean().item() for label in range(3)]
    expected = {
        "loss": F.cross_entropy(scores, y).item(),
        **dict.fromkeys(("accuracy", "both/right"), (scores.argmax(1) == y).float().mean().item()),
        **dict.fromkeys(("f1", "both/f1"), f1(scores, y)),
        "order": order(scores, y).item(),
        "auroc": roc_auc_score(y, scores.softmax(1), multi_class="ovr"),
        **{f"recall/{label}": recall for label, recall in enumerate(recalls)},
        **{f"by_class/of_{label}": recall for label, recall in zip("abc", recalls, strict=True)},
    }
    assert found == pytest.approx(expected, rel=1e-5)
    torch.testing.assert_close(torch.cat(list(trainer.predict(rows(count)))), scores)


@pytest.mark.slow
def test_metrics_see_each_sample_once():
    scores_on(23)


def scores_with_short_rounds():
    scores_on(23)
    scores_on(9)  # the third rank has no batch at all

    def gathering(model, batch):
        scores = model(batch[0])
        dist.all_gather([torch.empty_like(scores) for _ in range(3)], scores.detach())
        return {"loss": F.cross_entropy(scores, batch[1]), "prediction": scores, "target": batch[1]}

    trainer = linear(step_fn=gathering, metrics={"order": order})
    assert trainer.evaluate(rows())["order"] == order(None, Y)
    torch.testing.assert_close(torch.cat(list(trainer.predict(rows()))), trainer.model(X).detach())


@pytest.mark.slow
def test_on_three_ranks_too():
    on_ranks(3, scores_with_short_rounds)


def test_named_loaders_are_logged_each_under_its_name():
    trainer = linear(val_loader={"near": rows(9), "far": rows()}, metrics={"f1": f1}, config={"epochs": 2})
    trainer.fit()
    last = {name.removeprefix("val/"): value for name, value in trainer.history[-1].items() if name.startswith("val/")}
    assert list(last) == [f"{where}/{name}" for where in ("near", "far") for name in ("loss", "accuracy", "f1")]
    assert last == trainer.evaluate() and last["far/f1"] == trainer.evaluate(rows())["f1"]


def test_a_failure_in_the_second_set_names_its_sample_and_replays():
    x = X.clone()
    x[17] = torch.nan
    loaders = {"near": rows(), "far": DataLoader(TensorDataset(x, Y), 5)}
    with pytest.raises(TrainingFailure):
        linear(val_loader=loaders, config={"run_dir": "run"}).fit()
    assert findings("run")[0]["samples"] == [17]
    assert linear(val_loader=loaders).replay("run", refetch=True).reproduced


def test_batches_of_any_layout_are_joined():
    seen = {}

    def step_fn(model, batch):
        scores, length = model(batch[0]), 1 + len(batch[1]) % 3
        prediction = {
            "boxes": [{"score": row} for row in scores],
            "pair": (scores, scores[:, 0]),
            "text": ["a"] * len(scores),
        }
        return {"loss": scores.mean(), "prediction": prediction, "target": batch[1][:, None].expand(-1, length)}

    linear(step_fn=step_fn, metrics={"n": lambda p, t: seen.update(p, target=t) or 0}).evaluate(rows())
    assert len(seen["boxes"]) == len(seen["text"]) == 23 and [p.shape for p in seen["pair"]] == [(23, 3), (23,)]
    assert seen["target"].shape == (23, 3) and seen["target"][-1].tolist() == [Y[-1], -100, -100]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"metrics": {"odd": lambda p, t: 1 / 0}}, "the metric 'odd' raised ZeroDivisionError"),
        ({"metrics": {"odd": lambda p, t: "good"}}, "it must give a number"),
        ({"metrics": {"f1": f1}, "step_fn": lambda m, b: m(b[0]).mean()}, 'return "prediction" and "target"'),
    ],
)
def test_a_bad_metric_is_named_and_costs_no_step(arguments, words):
    with pytest.raises(TrainingFailure, match=words):
        linear(val_loader=rows(), config={"run_dir": "run"}, **arguments).fit()
    mended = arguments | {"metrics": None}
    resumed = linear(val_loader=rows(), config={"resume": "run/failures/step-6"}, **mended)
    resumed.fit()
    assert len(resumed.history["val/loss"]) == 1 and len(resumed.history) == 6


class Adds:
    def on_validation(self, run, metrics):
        if run.is_main:
            metrics |= {"val/custom": torch.tensor(float(run.epoch)), "note": "text", "table": torch.ones(2)}


def follow_an_added_metric():
    model = nn.Linear(4, 3)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    scheduler = ReduceLROnPlateau(optimizer, factor=0.5, patience=0)
    config = {"epochs": 9, "best": {"metric": "val/custom", "patience": 2}}
    trainer = linear(
        model=model, optimizer=optimizer, scheduler=scheduler, val_loader=rows(), callbacks=[Adds()], config=config
    )
    trainer.fit()
    assert trainer.history["val/custom"] == [1, 2, 3] and "note" not in trainer.history
    assert optimizer.param_groups[0]["lr"] == 0.025


def test_a_metric_that_a_callback_adds_is_logged_and_followed():
    follow_an_added_metric()


@pytest.mark.slow
def test_even_if_only_the_first_rank_adds_it():
    on_ranks(2, follow_an_added_metric)


def test_a_stored_run_is_evaluated_without_a_write():
    config = {"run_dir": "run", "epochs": 3, "ema": 0.8, "best": {"metric": "val/loss", "mode": "max"}}
    trained = linear(X, Y, val_loader=rows(), config=config)
    trained.fit()
    files = {path: path.stat().st_mtime_ns for path in Path().rglob("*")}
    stored, history = linear(X, Y, val_loader=rows(), config={"resume": "run"}), trained.history
    assert stored.evaluate(weights="best")["loss"] == history["val/loss"][0]
    assert stored.evaluate(weights="ema")["loss"] == history["val/ema/loss"][-1]
    assert stored.evaluate()["loss"] == stored.evaluate(weights="final")["loss"] == history["val/loss"][-1]
    assert_identical(list(stored.predict(rows())), list(trained.predict()))
    bare = linear(X, Y, config={"resume": "run"})
    assert bare.evaluate(rows()) == stored.evaluate()
    with pytest.raises(SettingsError, match="needs a val_loader"):
        bare.fit()
    assert {path: path.stat().st_mtime_ns for path in Path().rglob("*")} == files


def test_evaluating_from_a_callback_changes_nothing():
    class Peeks:
        def on_step(self, run, metrics):
            trainer.evaluate(rows())
            next(trainer.predict(rows()))

    def build(name, callbacks):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 3))
        return linear(model=model, callbacks=callbacks, config={"run_dir": name, "epochs": 2})

    build("plain", []).fit()
    (trainer := build("peeking", [Peeks()])).fit()
    assert_same_run("plain", "peeking")


def test_predict_streams_and_leaves_the_callers_modes_alone():
    class Endless(IterableDataset):
        def __iter__(self):
            return itertools.cycle(X)

    trainer = linear()
    for output in itertools.islice(trainer.predict(DataLoader(Endless(), 2)), 30):
        assert output.shape == (2, 3) and not output.requires_grad
        assert torch.is_grad_enabled() and trainer.model.training


class Pair(nn.Linear):
    def forward(self, x, shift):
        return super().forward(x + shift)


@pytest.mark.parametrize(
    "batch",
    [(X, X, Y), (X, X), {"x": X, "shift": X, "label": Y}, {"shift": X, "x": X}, {"id": Y, "x": X, "shift": X}],
)
def test_predict_needs_no_targets(batch):
    trainer = linear(model=Pair(4, 3))
    assert_identical(list(trainer.predict([batch])), [trainer.model(X, X).detach()])


def test_predict_keeps_what_step_fn_does_to_a_batch_or_says_that_it_cannot(caplog):
    trainer = linear(step_fn=lambda model, batch: F.cross_entropy(model(2 * batch[0]), batch[1]))
    doubled, plain = trainer.model(2 * X).detach(), trainer.model(X).detach()
    assert_identical(list(trainer.predict([(X, Y)])), [doubled])
    assert_identical(list(trainer.predict([(X,)], lambda model, batch: model(2 * batch[0]))), [doubled])
    assert not caplog.text
    assert_identical(list(trainer.predict([(X,)])), [plain])
    assert "the model is called on it" in caplog.text


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda trainer: trainer.evaluate(), "no val_loader"),
        (lambda trainer: trainer.evaluate([]), "no batches"),
        (lambda trainer: trainer.predict(X), "wrap the dataset in a DataLoader"),
        (lambda trainer: trainer.predict({"a": rows(), "b": rows()}), "one loader"),
        (lambda trainer: trainer.evaluate(rows(), weights="last"), "weights must be"),
        (lambda trainer: trainer.evaluate(rows(), weights="best"), "needs best.safetensors"),
    ],
)
def test_refusals(call, words):
    with pytest.raises(SettingsError, match=words):
        call(linear())


def test_the_training_batch_tells_an_optional_input_from_a_target():
    class Optional(Pair):
        def forward(self, x, shift=0):
            return super().forward(x, shift)

    trainer = linear(model=Optional(4, 3), train_loader=DataLoader(TensorDataset(X, X, Y)))
    assert_identical(list(trainer.predict([(X, X), (X, X, Y)])), [trainer.model(X, X).detach()] * 2)


def test_the_rows_of_a_bare_tensor_are_not_taken_for_fields():
    trainer = linear(step_fn=lambda model, batch: model(batch[0]).sum() * batch[1].sum())
    assert_identical(list(trainer.predict([X])), [trainer.model(X).detach()])


def test_a_step_may_validate_with_no_loss():
    def step_fn(model, batch):
        scores = model(batch[0])
        return F.cross_entropy(scores, batch[1]) if model.training else {"prediction": scores, "target": batch[1]}

    (trainer := linear(step_fn=step_fn, val_loader=rows(), metrics={"f1": f1})).fit()
    assert "val/f1" in trainer.history and "val/loss" not in trainer.history
