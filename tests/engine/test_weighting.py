"""With `weighting=count`, an update and a validation equal those of one large batch, however the data is cut."""

import math
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
import yaml
from helpers import QUIET, assert_identical, findings, linear
from processes import on_ranks
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, TensorDataset

from trainkit import Config, Trainer, TrainingFailure
from trainkit.engine.targets import count_in
from trainkit.storage.history import History

X = torch.randn(22, 6, 4, generator=torch.Generator().manual_seed(0))
Y = X[..., :3].argmax(-1)
Y[:9, 2:] = Y[12:, 5] = -100
Y[4:8] = -100  # a whole batch of 4 has no targets
WEIGHTS = torch.tensor([0.2, 1.0, 3.0])


def masked_by_hand(scores, y):
    return F.cross_entropy(scores.mT, y, reduction="none").sum() / (y != -100).float().sum()


def in_place(scores, y):
    loss = torch.zeros(())
    loss += F.cross_entropy(scores.mT, y)
    loss /= 4
    return loss


def given(scores, y):
    each = F.cross_entropy(scores.mT, y, reduction="none")[y != -100]
    return {"loss": each @ torch.full_like(each, 1 / max(len(each), 1)), "loss_count": (y != -100).sum()}


def guarded(scores, y):
    if not (scored := y != -100).any():
        return scores.sum() * 0
    return F.cross_entropy(scores[scored], F.one_hot(y[scored], 3).float())


def sample_by_sample(scores, y):
    lengths, y = 2 + (y[:, 0] > 0), y.clamp(min=0)
    return sum(F.cross_entropy(scores[i, :length], y[i, :length]) for i, length in enumerate(lengths)) / len(y)


LOSSES = {
    "cross entropy": lambda s, y: F.cross_entropy(s.mT, y),
    "flattened": lambda s, y: nn.CrossEntropyLoss()(s.reshape(-1, 3), y.reshape(-1)),
    "another ignore_index": lambda s, y: F.nll_loss(s.log_softmax(-1).mT, y.clamp(min=0), ignore_index=0),
    "class weights": lambda s, y: F.cross_entropy(s.mT, y, WEIGHTS),
    "smoothed": lambda s, y: F.cross_entropy(s.mT, y, WEIGHTS, label_smoothing=0.1),
    "scaled": lambda s, y: (0.5 * F.cross_entropy(s.mT, y)).mean(),
    "two heads": lambda s, y: torch.stack([F.cross_entropy(s.mT, y), F.cross_entropy(2 * s.mT, y)]).mean(),
    "selected": lambda s, y: F.mse_loss(s[y != -100], torch.ones_like(s[y != -100])),
    "selected l1": lambda s, y: F.l1_loss(s[y != -100], torch.ones_like(s[y != -100])),
    "selected binary": lambda s, y: F.binary_cross_entropy_with_logits(s[y != -100][:, 0], (y[y != -100] > 0).float()),
    "soft labels, guarded": guarded,
    "divergence": lambda s, y: F.kl_div(
        s[y != -100].log_softmax(1), F.one_hot(y[y != -100], 3).float(), reduction="batchmean"
    ),
    "summed and divided": lambda s, y: F.cross_entropy(s.mT, y, reduction="sum") / (y != -100).sum(),
    "masked by hand": masked_by_hand,
    "in place": in_place,
    "given": given,
    "mean by hand": lambda s, y: s.square().mean(),
    "mean of means": lambda s, y: s.square().mean(0).mean(),
    "time first": lambda s, y: s.transpose(0, 1).square().sum(-1).mean(),
    "no count to be found": lambda s, y: s.square().flatten(1).sum(1) @ torch.full((len(s),), 1 / len(s)),
    "sample by sample": sample_by_sample,
    "sample by sample, by hand": lambda s, y: torch.stack(
        [a[: 2 + int(b[0] > 0)].square().mean() for a, b in zip(s, y, strict=True)]
    ).mean(),
    "checkpointed": lambda s, y: checkpoint(F.mse_loss, s, torch.ones_like(s), use_reentrant=False),
}


def fit(loss, size, accumulate=1, through_step_fn=False, **settings):
    loader = DataLoader(TensorDataset(X, Y), size)
    objective = {"step_fn": lambda m, b: loss(m(b[0]), b[1])} if through_step_fn else {"loss_fn": loss}
    config = {"max_steps": 3, "accumulate": accumulate} | settings
    trainer = linear(X, Y, train_loader=loader, val_loader=loader, config=config, **objective)
    trainer.fit()
    return trainer


def outcome(trainer):
    return trainer.model.state_dict(), {name: trainer.history[name] for name in ("loss", "grad_norm", "val/loss")}


def assert_alike(one, other):
    torch.testing.assert_close(one, other, rtol=2e-5, atol=1e-6)


@pytest.mark.parametrize("name", LOSSES)
def test_small_batches_equal_one_large_batch(name):
    whole = outcome(fit(LOSSES[name], 22))
    assert_alike(outcome(fit(LOSSES[name], 4, 6)), whole)
    assert_alike(outcome(fit(LOSSES[name], 7, 4, through_step_fn=True)), whole)  # whose last batch has one sample


@pytest.mark.parametrize("name", ["cross entropy", "masked by hand"])
def test_a_penalty_on_the_weights_does_not_hide_the_count(name):
    def step_fn(model, batch):
        anchored = F.mse_loss(model.weight, torch.ones_like(model.weight))
        return (
            0.01 * model.weight.square().mean() + LOSSES[name](model(batch[0]), batch[1]) + model.bias.norm() + anchored
        )

    results = []
    for size in (22, 11):
        loader = DataLoader(TensorDataset(X, Y), size)
        (run := linear(X, train_loader=loader, val_loader=loader, step_fn=step_fn, config={"accumulate": 2})).fit()
        results.append(outcome(run))
    assert_alike(*results)


def test_a_minor_term_does_not_set_the_count():
    def loss(scores, y):
        return F.mse_loss(scores, torch.ones_like(scores)) + 1e-6 * F.cross_entropy(scores.mT, y)

    assert_alike(outcome(fit(loss, 11, 2)), outcome(fit(loss, 22)))


def test_a_callbacks_own_optimizer_gets_the_mean_gradient_too():
    class Biases:
        def before_update(self, run):
            run.model.bias.data -= run.model.bias.grad

    def run(size):
        torch.manual_seed(0)
        model = nn.Linear(4, 3)
        parts = {"optimizer": torch.optim.SGD([model.weight], 0.1), "loss_fn": LOSSES["flattened"]}
        linear(X, Y, model, size, {"accumulate": 22}, callbacks=[Biases()], **parts).fit()
        return model.state_dict()

    assert_alike(run(4), run(22))


def test_an_empty_first_batch_does_not_use_up_the_loss_scale():
    def loss(scores, y):
        return F.cross_entropy(scores.mT, y, reduction="none").sum() / ((y != -100).sum() + 1e-8)

    config = {"accumulate": 4, "precision": "fp16", "epochs": 20}
    (trainer := linear(X[4:12], Y[4:12], batch_size=2, loss_fn=loss, config=config)).fit()
    assert len(trainer.history) == 20


def test_a_loss_times_zero_keeps_its_validation_metrics():
    history = fit(lambda s, y: {"loss": 0 * s.mean(), "one": 1.0}, 4, 2).history
    assert history["val/loss"] == [0] and history["val/one"] == [1]


def test_in_inference_mode():
    trainer = fit(LOSSES["flattened"], 9)
    with torch.inference_mode():
        assert trainer.evaluate()["loss"] == trainer.history["val/loss"][-1]


@pytest.mark.parametrize(
    "loss", [lambda s, y: F.cross_entropy(s.mT, y, reduction="sum"), lambda s, y: s.square().sum()]
)
def test_a_summed_loss_keeps_the_mean_over_batches(loss):
    assert_identical(outcome(fit(loss, 5, 5)), outcome(fit(loss, 5, 5, weighting="batch")))


def test_equal_counts_give_the_same_bits_as_equal_weights():
    def loss(scores, y):
        return F.mse_loss(scores, torch.ones_like(scores))

    runs = [fit(loss, 3, 3, weighting=weighting, max_steps=2) for weighting in ("count", "batch")]
    assert_identical(*(run.model.state_dict() for run in runs))


def test_losses_of_different_kinds_are_not_weighed_against_each_other():
    def by_task(scores, y):
        return F.cross_entropy(scores[:, 0], y[:, 0].clamp(min=0)) if y[0, 2] < 0 else F.mse_loss(scores, scores * 0)

    assert_alike(outcome(fit(by_task, 11, 2)), outcome(fit(by_task, 11, 2, weighting="batch")))


def test_metrics_follow_the_targets_but_not_the_class_weights():
    def with_accuracy(weight, scored):
        def loss(scores, y):
            right = (scores.argmax(-1) == y)[scored(y)].float().mean()
            return {
                "loss": F.cross_entropy(scores.mT, y.clamp(min=-100 if weight is None else 0), weight),
                "right": right,
            }

        return loss

    for loss in (with_accuracy(None, lambda y: y != -100), with_accuracy(WEIGHTS, lambda y: y < 3)):
        whole, split = fit(loss, 22).history, fit(loss, 4, 6).history
        assert_alike(*([history["right"], history["val/right"]] for history in (whole, split)))


def test_loss_count_is_a_metric_only_where_it_is_not_a_count():
    assert "loss_count" not in fit(given, 22).history
    assert fit(given, 22, weighting="batch").history["loss_count"][0] == (Y != -100).sum()
    with pytest.raises(TrainingFailure, match="must be a number of targets"):
        fit(lambda s, y: {"loss": s.mean(), "loss_count": -1}, 4, 2)


def test_a_step_with_no_targets_at_all_fails_as_one_large_batch_does():
    with pytest.raises(TrainingFailure) as failure:
        fit(LOSSES["cross entropy"], 2, 2)
    assert failure.value.findings[0].step == 2


def test_a_batch_with_no_targets_is_not_blamed_for_another():
    x = X.clone()
    x[10] = math.nan
    with pytest.raises(TrainingFailure):
        linear(x, Y, loss_fn=LOSSES["cross entropy"], config={"accumulate": 3, "run_dir": "run"}).fit()
    assert [(found["code"], found["samples"]) for found in findings("run")] == [("non-finite-sample", [10])]


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_in_half_precision(precision):
    whole, split = (fit(LOSSES["flattened"], *cut, precision=precision).model.weight for cut in ((22, 1), (4, 6)))
    torch.testing.assert_close(whole, split, rtol=0, atol=2e-3)


def test_a_count_that_half_precision_would_round():
    scores, y = torch.zeros(1003, 2, dtype=torch.bfloat16, requires_grad=True), torch.zeros(1003, dtype=torch.long)
    y[:2] = -100
    assert count_in(F.cross_entropy(scores, y), 1003).value == 1001


def language_model(kind):
    import transformers

    torch.manual_seed(0)
    if kind == "gpt2":
        sizes = {"n_embd": 8, "n_layer": 1, "n_head": 1, "resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0}
        return transformers.GPT2LMHeadModel(transformers.GPT2Config(vocab_size=3, **sizes))
    if kind == "t5":
        sizes = {"d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 1, "dropout_rate": 0}
        return transformers.T5ForConditionalGeneration(
            transformers.T5Config(vocab_size=3, decoder_start_token_id=0, **sizes)
        )
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
    still = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
    return transformers.BertForMaskedLM(transformers.BertConfig(vocab_size=3, **sizes, **still))


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "compiled"), [("gpt2", False), ("bert", False), ("t5", False), ("gpt2", True)])
def test_hugging_face_models(kind, compiled):
    def run(size, accumulate):
        rows = [{"input_ids": y.clamp(min=0), "labels": y} for y in Y]
        model, loader = language_model(kind), DataLoader(rows, size)
        called = torch.compile(model, backend="aot_eager") if compiled and accumulate > 1 else model
        config = QUIET | {"max_steps": 2, "accumulate": accumulate}
        trainer = Trainer(called, torch.optim.SGD(model.parameters(), 0.1), loader, val_loader=loader, config=config)
        trainer.fit()
        return outcome(trainer)

    torch.testing.assert_close(run(11, 2), run(22, 1), rtol=1e-4, atol=1e-5)


def on_several_ranks():
    loss = LOSSES["smoothed"]
    straight = fit(loss, 4, 3, max_steps=4)
    fit(loss, 4, 3, max_steps=1, run_dir="cut")
    assert_identical(fit(loss, 4, 3, max_steps=4, resume="cut").model.state_dict(), straight.model.state_dict())
    return straight.model.state_dict(), straight.run_dir


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [2, 3])
def test_ranks_equal_one_large_batch_and_resume_exactly(ranks):
    weights, logged = outcome(fit(LOSSES["smoothed"], 22, max_steps=4))
    for own, run in on_ranks(ranks, on_several_ranks):
        assert_alike((own, {name: History(run / "metrics.jsonl")[name] for name in logged}), (weights, logged))


@pytest.mark.parametrize("config", [dict, Config])
def test_a_run_from_before_the_setting_goes_on_as_it_began(config):
    def run(**settings):
        parts = linear(X, Y, batch_size=9)
        loader, common = DataLoader(TensorDataset(X, Y), 9), QUIET | {"accumulate": 2, "seed": 0}
        trainer = Trainer(
            parts.model, parts.optimizer, loader, LOSSES["flattened"], config=config(**common, **settings)
        )
        trainer.fit()
        return trainer

    run(max_steps=2, weighting="batch", run_dir="old")
    stored = yaml.safe_load(Path("old/config.yaml").read_text())
    del stored["weighting"]
    Path("old/config.yaml").write_text(yaml.dump(stored))
    resumed = run(max_steps=6, resume="old")
    assert_identical(resumed.model.state_dict(), run(max_steps=6, weighting="batch").model.state_dict())
    assert not torch.equal(resumed.model.weight, run(max_steps=6).model.weight)
