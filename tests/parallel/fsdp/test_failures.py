"""Under FSDP, a failure on one rank hangs nobody, and what FSDP would get wrong in silence is named."""

import resource
import signal
import time
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from helpers import RECIPE, assert_identical, assert_same_run, findings, weights
from parallel.fsdp.programs import WIDTH, WORDS, Language, Sentences, fit, language, rank, trainer
from processes import launch, on_ranks
from safetensors.torch import load_file, save_file
from torch import nn
from torch.utils.data import DataLoader

from trainkit import PreflightError, SettingsError, TrainingFailure
from trainkit.failure import folders
from trainkit.storage import store

pytestmark = pytest.mark.slow

SAMPLE = 14  # in the second step's second batch, which is rank 1's


def spoiled(kind):
    def spoil(index, tokens, labels):
        if index != SAMPLE:
            return tokens, labels
        if kind == "unreadable":
            raise OSError("truncated file")
        return (tokens * 0 + WORDS, labels) if kind == "token" else (tokens * 0, labels * 0 + WORDS * (kind == "label"))

    class Brittle(torch.autograd.Function):
        @staticmethod
        def forward(context, x, is_marked):
            context.is_marked = is_marked
            return x.clone()

        @staticmethod
        def backward(context, grad):
            if context.is_marked:
                raise ValueError("no way back")
            return grad, None

    def step_fn(model, batch):
        spread = batch[0].sum(1)  # zero for the marked sample alone
        x = model.blocks[0](model.embedding(batch[0]))
        x = model.blocks[1](Brittle.apply(x, kind == "backward" and not spread.all()))
        scores = model.head(model.blocks[2](x)).mT * model.scale
        extra = {"loss": spread.log(), "gradient": (scores[:, 0, 0].square() * spread).sqrt()}.get(kind, scores * 0)
        return F.cross_entropy(scores, batch[1]) + 1e-3 * extra.mean()

    return language(spoil=spoil, step_fn=step_fn)


KINDS = ("token", "label", "backward", "unreadable", "loss", "gradient")


def failure_of(build, max_steps=5, **settings):
    try:
        fit(build, max_steps=max_steps, **settings)
    except (TrainingFailure, PreflightError) as failure:
        return failure.findings[0]
    except SettingsError as error:
        return str(error)
    return None


def every_failure():
    found = {kind: failure_of(partial(spoiled, kind), run_dir=kind) for kind in KINDS}
    fit(partial(spoiled, "loss"), run_dir="before", max_steps=1)
    replays = [trainer(partial(spoiled, kind)).replay("token") for kind in ("token", "loss")]
    replays.append(trainer(language).replay("gradient"))
    fit(partial(spoiled, "loss"), run_dir="skipping", max_steps=5, on_failure="skip")
    fit(partial(spoiled, "unreadable"), run_dir="unread", max_steps=5, on_failure="skip")
    return found, replays


def test_a_failure_on_one_rank_is_saved_whole_named_and_replayed():
    (found, replays), (other, _) = on_ranks(2, every_failure)
    assert found == other
    for kind, finding in found.items():
        alone = failure_of(partial(spoiled, kind), accumulate=2)
        assert (finding.code, finding.samples, finding.where) == (alone.code, [SAMPLE], alone.where), kind
        assert (finding.step, finding.rank) == (2, 1)
        replay = trainer(partial(spoiled, kind)).replay(kind)
        assert (replay.reproduced, replay.findings[0].samples) == (True, [SAMPLE]), kind
    assert_identical(store.read(folders.newest_failure(Path("backward")))["model"], weights("before"))
    assert [(replay.reproduced, replay.findings and replay.findings[0].samples) for replay in replays] == [
        (True, [SAMPLE]),
        (True, [SAMPLE]),  # the bundle has the batch as it was
        (False, []),
    ]

    assert_identical(weights("skipping"), weights("unread"))
    assert {(each["code"], *each["samples"]) for each in findings("skipping", "warning")} == {("skipped-step", SAMPLE)}
    fit(partial(spoiled, "loss"), run_dir="alone", max_steps=5, on_failure="skip", accumulate=2)
    torch.testing.assert_close(weights("skipping"), weights("alone"))


def layer_drop():
    return language(Language(lambda block, x: block(x) if torch.rand(()) < 0.5 else x))


def with_callback(hook, act):
    return lambda: language(callbacks=[type("Callback", (), {hook: lambda self, run, *_: act(run)})()])


def parting_late():
    model, calls = Language(), []

    def call(block, x):
        calls.append(block)
        return model.blocks[0](x) if len(calls) > 13 and rank() else block(x)

    model.call = call
    return language(model, val_loader=None)


def clamping():
    model = Language()
    model.blocks[1].up.register_forward_pre_hook(lambda layer, _: (layer.weight.data.clamp_(-0.1, 0.1), None)[1])
    return language(model)


def updating_on_one():
    made = language()
    made["optimizer"].register_step_pre_hook(lambda *_: 1 / 0 if rank() else None)
    return made


def sample_on(run, everywhere):
    if everywhere or run.is_main:
        with torch.no_grad():
            return run.model(torch.zeros(1, 2, dtype=torch.long))
    return None


def sample_before_a_change(run):
    """The other rank would have changed its rows by then."""
    sample_on(run, everywhere=False)
    run.model.embedding.weight.data.mul_(0.5)


def sample_every_way(run):
    torch.manual_seed(0)
    together = sample_on(run, everywhere=True)
    alone = run.with_whole_model(lambda: (torch.manual_seed(0), sample_on(run, everywhere=False))[1])
    assert_identical(together, alone)
    whole = run.model.embedding.weight.full_tensor()
    if run.is_main and run.step == 1:  # the other rank lends its rows unasked
        torch.manual_seed(0)
        assert_identical(together, sample_on(run, everywhere=False))
    elif run.is_main:
        save_file(run.model.embedding.state_dict(), "own.safetensors")
        assert_identical(load_file("own.safetensors")["weight"], whole)


def replace_weight(run):
    run.model.blocks[0].up.weight = nn.Parameter(torch.zeros(2, WIDTH))


def functional():
    def step_fn(model, batch):
        doubled = {"blocks.1.up.weight": 2 * model.blocks[1].up.weight}
        return F.cross_entropy(torch.func.functional_call(model, doubled, batch[0]), batch[1])

    return language(step_fn=step_fn)


def slow_at_first():
    naps = [1.0 * rank()]
    return language(Language(lambda block, x: (time.sleep(naps.pop() if naps else 0), block(x))[1]), val_loader=None)


def stood_in_for():
    """The other rank runs a copy of the last batch, and fails first."""

    def spoil(index, tokens, labels):
        return tokens, labels + WORDS * (index == 8) * (labels >= 0)

    def loss_fn(scores, labels):
        time.sleep(0.2 * (not rank() and len(labels) == 1))
        return F.cross_entropy(scores, labels)

    return language(train_loader=DataLoader(Sentences(9, spoil), 4), loss_fn=loss_fn)


def full_at_the_end():
    """After the last checkpoint, so that it is the final weights that cannot be written."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)

    def build():
        made = with_callback(
            "on_validation", lambda _: resource.setrlimit(resource.RLIMIT_FSIZE, (60_000, limits[1]))
        )()
        made["model"].large = nn.Parameter(torch.zeros(200, 200, dtype=torch.float64), False)
        return made

    try:
        return failure_of(build, max_steps=1)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def every_silent_fault():
    hasty = {"stall_after": 20}
    return {
        "layer drop, in preflight": failure_of(layer_drop, debug="only"),
        "layer drop": failure_of(layer_drop),
        "later": failure_of(parting_late, **hasty),
        "one rank samples": failure_of(with_callback("on_step", sample_before_a_change)),
        "one rank logs": failure_of(with_callback("on_step", lambda run: rank() or run.model.head.weight.std())),
        "functional": failure_of(functional),
        "slow": failure_of(slow_at_first, max_steps=1, stall_after=3),
        "stood in for": failure_of(stood_in_for),
        "full disk": full_at_the_end(),
        "all ranks sample": failure_of(with_callback("on_step", sample_every_way), max_steps=2),
        "clamping": failure_of(clamping),
        "replacing": failure_of(with_callback("on_step", replace_weight)),
        "half an update": failure_of(updating_on_one, run_dir="half"),
    }


def zero_and_read():
    def act(run):
        weight = run.model.embedding.weight
        weight.data = weight.data * 0
        weight.grad.norm().item()

    made = fit(with_callback("on_step", act), max_steps=1)
    return [each for each in made.findings if each.severity != "info"], made.model.embedding.weight.full_tensor().any()


def test_a_callback_may_set_a_weights_data_and_is_told_of_a_shards_norm():
    ((finding,), is_left), _ = on_ranks(2, zero_and_read)
    assert (finding.code, finding.evidence["line"]) == ("shard-read-as-whole", "weight.grad.norm().item()")
    assert not is_left


def test_what_fsdp_would_get_wrong_in_silence_is_named():
    found, _ = on_ranks(2, every_silent_fault)
    assert {name: finding and finding.code for name, finding in found.items()} == {
        "layer drop, in preflight": "blocks-differ",
        "layer drop": "blocks-differ",
        "later": "blocks-differ",
        "one rank samples": "blocks-differ",
        "one rank logs": "blocks-differ",
        "functional": "cannot-shard",
        "slow": None,
        "stood in for": "label-out-of-range",
        "full disk": "cannot-save",
        "all ranks sample": None,
        "clamping": "cannot-shard",
        "replacing": "cannot-shard",
        "half an update": "exception",
    }
    assert "as in earlier passes" in found["later"].message and "with_whole_model" in found["one rank samples"].help
    assert (found["clamping"].where, found["replacing"].where) == (["blocks.1.up.weight"], ["blocks.0.up.weight"])
    assert folders.summary(folders.newest_failure(Path("half")))["has_state"] is False


class TrustRatio(torch.optim.SGD):
    """As LAMB and LARS are often written."""

    @torch.no_grad()
    def step(self):
        for weight in (weight for weight in self.param_groups[0]["params"] if weight.grad is not None):
            weight.sub_(weight.grad, alpha=0.01 * weight.abs().sum().item() / weight.grad.abs().sum().item())


class Signs(torch.optim.SGD):
    @torch.no_grad()
    def step(self):
        for weight in (weight for weight in self.param_groups[0]["params"] if weight.grad is not None):
            weight.sub_(weight.grad.sign() * weight.grad.norm(), alpha=0.01)


class Assigning(torch.optim.SGD):
    def step(self):
        for weight in self.param_groups[0]["params"]:
            weight.data = weight.data - 0.01 * weight.grad


def changed(change):
    def build():
        change(model := Language())
        return language(model)

    return build


def blank_buffer(model):
    model.to("meta").register_buffer("table", torch.arange(3.0, device="meta"))
    model.head.weight = model.embedding.weight


REFUSED = {
    "Adafactor": (lambda: language(optimizer=torch.optim.Adafactor), {}),
    "TrustRatio, which makes other updates": (lambda: language(optimizer=TrustRatio), {}),
    "Assigning, which makes other updates": (lambda: language(optimizer=Assigning), {}),
    "embedding, which has sparse": (changed(lambda model: setattr(model.embedding, "sparse", True)), {}),
    "embedding, whose max_norm": (changed(lambda model: setattr(model.embedding, "max_norm", 1.0)), {}),
    "extra.weight, which is lazy": (changed(lambda model: setattr(model, "extra", nn.LazyLinear(2))), {}),
    "blocks.2, which trains weights of several types": (changed(lambda model: model.blocks[2].up.double()), {}),
    "head.bias, whose gradient's hook": (changed(lambda model: model.head.bias.register_hook(torch.neg)), {}),
    "table was built on the meta device": (changed(blank_buffer), {}),
    "did you mean Block": (language, {"fsdp": {"wrap": ["Blok"]}}),
    "fsdp.shards=3 does not divide": (language, {"fsdp": {"shards": 3}}),
    "same model on every rank": (changed(lambda model: setattr(model, "extra", nn.Linear(1, 1 + rank()))), {}),
}


def every_refusal():
    messages = {phrase: failure_of(build, **settings) for phrase, (build, settings) in REFUSED.items()}
    muon = lambda weights: torch.optim.Muon([weight for weight in weights if weight.ndim == 2])  # noqa: E731
    return messages, [failure_of(partial(language, optimizer=optimizer), max_steps=1) for optimizer in (Signs, muon)]


def test_what_cannot_be_sharded_is_refused_by_name():
    for messages, sound in on_ranks(2, every_refusal):
        assert {phrase: message for phrase, message in messages.items() if phrase not in str(message)} == {}
        assert sound == [None, None]


@pytest.mark.parametrize(("fault", "codes"), [("data.fault=label", [1, 1, 1]), ("data.fault=kill", [-9, 1, 1])])
def test_every_process_ends_and_the_run_goes_on(fault, codes):
    """The toy has BatchNorm, a scalar, and a layer that only some passes use."""
    program = [RECIPE, "parallel=fsdp", "fsdp.wrap=[Sequential]", "checkpoint.every=1", "max_steps=5", "report=false"]
    assert sorted(process.code for process in launch(3, *program, fault, "run_dir=run")) == codes
    assert [process.code for process in launch(3, "resume=run", "data.fault=null")] == [0, 0, 0]
    assert [process.code for process in launch(3, *program, "run_dir=straight")] == [0, 0, 0]
    assert_same_run("run", "straight")
