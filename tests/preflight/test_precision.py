"""Experiments on a program's logic run in float32, and those on its real precision do not."""

import threading

import pytest
import torch
import torch.nn.functional as F
from babysitter import programs as watched
from checks import scoring
from checks.programs import Net, alarms, blobs, checked, mlp, program, stage, text, trainer, warnings_of
from torch import nn
from torch.utils.checkpoint import checkpoint

from trainkit import DebugTrainer, Trainer
from trainkit.analysis.precision import set_full_precision
from trainkit.analysis.tf32 import allows_tf32


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "precision"),
    [
        ("decoder_without_causal_mask", "bf16"),
        ("einsum_attention_without_causal_mask", "fp16"),
        ("softmax_before_gathered_log_softmax", "fp16"),
        ("pairwise_distance_sqrt_of_zero", "fp16"),  # its NaN gradient is no overflow
        ("bf16_updates_rounded_away", "bf16"),
        ("view_instead_of_transpose", "tf32"),
        ("hard_coded_batch_size", "bf16"),  # it has an LSTM
    ],
)
def test_a_case_scores_as_in_float32(name, precision, tmp_path):
    with scoring.computing_in(precision) as settings:
        broken = scoring.run(name, True, 0, tmp_path / "broken", train=False, **settings)
        correct = scoring.run(name, False, 0, tmp_path / "correct", train=False, **settings)
    assert broken.when_named() == "preflight" and len(broken.alarms) == 1, broken.text()
    assert not correct.alarms and "could not run" not in correct.text(), correct.text()


def plain(attend, h):
    return attend(h)


def in_own_autocast(attend, h):
    with torch.autocast(h.device.type, torch.bfloat16):
        return attend(h)


def checkpointed(attend, h):
    return checkpoint(in_own_autocast, attend, h, use_reentrant=False)


def with_own_cast(attend, h):
    return attend(h.to(torch.bfloat16))


def half_only(attend, h):
    if (result := attend(h)).dtype == torch.float32:
        raise RuntimeError("this kernel supports only fp16 and bf16")
    return result


def short_of_memory(attend, h):
    """Only a few rows fit in float32."""
    if (result := attend(h)).dtype == torch.float32 and len(h) > 8:
        raise torch.OutOfMemoryError("out of memory")
    return result


def noisy(attend, h):
    """As a kernel that adds in another order each time."""
    noise = torch.rand(h.shape, generator=torch.Generator().manual_seed(torch.Generator().seed()))
    return attend(h) + 1e-3 * noise.to(h.device)


def decoder(is_causal, around=plain, leak=0.05, dtype=torch.float32):
    """Its attention adds so little that rounding to bf16 could be taken for it."""

    def forward(m, ids):
        def attend(h):
            return m.out(F.scaled_dot_product_attention(*m.qkv(h).chunk(3, -1), is_causal=is_causal))

        h = m.embed(ids)
        return m.head(m.norm(h + leak * around(attend, h))).transpose(1, 2)

    parts = {"qkv": nn.Linear(16, 48, bias=False), "out": nn.Linear(16, 16), "head": nn.Linear(16, 12)}
    model, tokens = Net(forward, embed=nn.Embedding(12, 16), norm=nn.LayerNorm(16), **parts), text()
    return program(model.to(dtype), (tokens[:, :-1], tokens[:, 1:]))


@pytest.mark.parametrize(
    ("options", "precision"),
    [
        ({}, "fp16"),
        ({"around": in_own_autocast}, "no"),
        ({"around": checkpointed}, "no"),
        ({"dtype": torch.bfloat16}, "no"),
        ({"dtype": torch.float16}, "no"),
        ({"dtype": torch.bfloat16, "around": with_own_cast}, "bf16"),
        ({"around": short_of_memory}, "bf16"),
        ({"around": noisy, "leak": 1}, "no"),
    ],
)
def test_a_missing_causal_mask_is_found_wherever_the_rounding_comes_from(options, precision):
    assert warnings_of(decoder(False, **options), "model", precision=precision) == ["sees-the-future"]
    report = checked(decoder(True, **options), "model", precision=precision)
    assert not alarms(report) and report.stages[0].summary == "samples stay apart; no position sees its future"


@pytest.mark.parametrize("around", [half_only, short_of_memory, checkpointed])
def test_what_works_only_in_half_precision_is_no_finding(around):
    report = checked(decoder(True, around), "verify_step", "overfit sweep", "check_flow", "model", precision="bf16")
    assert not alarms(report) and {each.status for each in report.stages} == {"passed"}
    assert ("as far as rounding" in stage(report, "model").summary) == (around is half_only)


def test_a_large_leak_is_still_found_in_half_precision():
    assert warnings_of(decoder(False, half_only, leak=10), "model", precision="bf16") == ["sees-the-future"]


def test_an_overflow_that_only_fp16_has_is_an_error():
    def built():
        return program(Net(lambda m, x: m.net(x) * 1e6 / 1e6, net=mlp()))

    assert warnings_of(built(), "verify_step", precision="bf16") == []
    assert warnings_of(built(), "verify_step", precision="fp16") == ["non-finite-loss"]


def test_a_probability_that_bf16_rounds_to_one_after_some_steps_is_found():
    def step(model, batch):
        p, y = model(batch[0]).squeeze(1).clamp(-12, 12).sigmoid(), batch[1].float()
        return -(y * p.log() + (1 - y) * (1 - p).log()).mean()

    def built():
        return program(mlp(8, 32, 1), blobs(classes=2), lr=0.05, step_fn=step)

    assert warnings_of(built(), "overfit sweep") == []
    assert warnings_of(built(), "overfit sweep", precision="bf16") == ["non-finite-loss"]


def test_training_and_its_stream_keep_the_real_precision():
    def run(kind):
        torch.manual_seed(0)
        (x, y), teacher = blobs(), nn.Linear(8, 8).requires_grad_(False)
        seen = []

        def stream():
            while True:
                seen.append(allows_tf32(torch.device("cpu")))
                rows = torch.randint(len(x), (16,))
                with torch.autocast("cpu", torch.bfloat16):
                    features = teacher(x[rows])
                yield features.float(), y[rows]

        fitted = trainer(program(train_loader=stream()), kind, precision="bf16", max_steps=40)
        fitted.fit()
        assert all(seen) and not alarms(fitted)
        return fitted.model

    with scoring.computing_in("tf32"):
        assert watched.same_weights(run(DebugTrainer), run(Trainer))
        assert torch.get_float32_matmul_precision() == "high"


def test_a_thread_of_the_users_keeps_its_precision():
    go, seen = threading.Event(), []

    def work():
        go.wait(60)
        with torch.autocast("cpu", torch.bfloat16):
            seen.extend([(torch.eye(2) @ torch.eye(2)).dtype, allows_tf32(torch.device("cpu"))])

    with scoring.computing_in("tf32"):
        (thread := threading.Thread(target=work)).start()
        set_full_precision(True)
        try:
            go.set()
            thread.join(60)
        finally:
            set_full_precision(False)
    assert seen == [torch.bfloat16, True]


def test_the_babysitters_experiments_run_in_float32(capsys):
    def step(model, batch):
        print((scores := model(batch[0])).dtype)  # the sandbox would undo any other record
        return F.cross_entropy(scores, batch[1])

    model = watched.mlp()
    optimizer = torch.optim.SGD(model.parameters(), 1e-5)
    fitted = watched.train(155, model=model, optimizer=optimizer, step_fn=step, config={"precision": "bf16"})
    watched.only_alarm(fitted, "learning-rate-too-low")
    types = capsys.readouterr().out.split()
    assert types.count("torch.float32") > 100 and types[-1] == "torch.bfloat16"
