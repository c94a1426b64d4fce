"""Steps that communicate between the ranks, and other programs whose ranks could part or wait for ever."""

import itertools
from functools import partial

import pytest
import torch
import torch.distributed as dist
import torch.distributed.nn.functional as differentiable
import torch.nn.functional as F
from helpers import findings, linear, lines, weights
from processes import on_ranks, start_ranks
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

from trainkit import DebugTrainer, Trainer, TrainingFailure
from trainkit.parallel.ranks import join

pytestmark = pytest.mark.slow


class Rows(TensorDataset):
    unreadable = None

    def __getitem__(self, index):
        if index == self.unreadable:
            raise OSError("unreadable")
        return super().__getitem__(index)


def rows(count, seed=1, spoiled=None, unreadable=None):
    x = torch.randn(count, 4, generator=torch.Generator().manual_seed(seed))
    y = x[:, :3].argmax(1)
    if spoiled is not None:
        x[spoiled] = torch.nan
    dataset = Rows(x, y)
    dataset.unreadable = unreadable
    return dataset


def mlp(*middle):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 16, bias=not middle), *middle, nn.Tanh(), nn.Linear(16, 3))


def plain(model, batch):
    return F.cross_entropy(model(batch[0]), batch[1])


def gathers_with_gradient(model, batch):
    scores = model(batch[0])
    everyone = torch.cat(differentiable.all_gather(scores))
    return F.cross_entropy(scores, batch[1]) + 0.1 * (scores @ everyone.T).logsumexp(1).mean()


class TwoViews:
    """InfoNCE over all ranks. It asks for its rank once, and puts its own features back among the gathered ones."""

    def __init__(self):
        self.rank, self.size = join().rank, join().size

    def __call__(self, model, batch):
        left, right = (F.normalize(model(batch[0] + 0.05 * torch.randn_like(batch[0])), dim=1) for _ in range(2))
        gathered = [torch.zeros_like(right) for _ in range(self.size)]
        dist.all_gather(gathered, right.detach())
        gathered[self.rank] = right
        return F.cross_entropy(10 * left @ torch.cat(gathered).T, torch.arange(len(left)) + self.rank * len(left))


def reduces_a_metric(model, batch):
    loss = plain(model, batch)
    dist.all_reduce(total := loss.detach().clone())
    return {"loss": loss, "total": total}


def make(step, train, val=None, model=None, kind=Trainer, size=8, **config):
    loaders = {"train_loader": DataLoader(train, size), "val_loader": val and DataLoader(val, size)}
    return linear(model=model or mlp(), step_fn=step, kind=kind, config={"seed": 0} | config, **loaders)


def flat(trainer):
    return torch.cat([parameter.detach().flatten() for parameter in trainer.model.parameters()]).tolist()


def straight_resumed_and_debugged(name, count, accumulate):
    step = TwoViews() if name == "two views" else globals()[name]

    def fit(kind=Trainer, **config):
        (trainer := make(step, rows(count), rows(21, 2), kind=kind, accumulate=accumulate, **config)).fit()
        return trainer

    straight = fit(epochs=2, run_dir="straight")
    fit(max_steps=max(1, len(lines("straight", "metrics.jsonl")) // 2 - 1), run_dir="resumed")
    return flat(straight), flat(fit(epochs=2, resume="resumed")), flat(fit(DebugTrainer, epochs=2, run_dir="debug"))


@pytest.mark.parametrize(
    ("ranks", "step", "count", "accumulate"),
    [
        (2, "gathers_with_gradient", 72, 1),  # a rank has no batch
        (2, "gathers_with_gradient", 77, 1),  # a rank has a short one
        (2, "two views", 85, 2),
        (3, "two views", 61, 1),  # both at once
        (2, "gathers_with_gradient", 13, 1),  # in the very first step
        (2, "reduces_a_metric", 69, 1),
    ],
)
def test_a_step_with_collectives_trains_validates_resumes_and_passes_preflight(ranks, step, count, accumulate):
    results = on_ranks(ranks, straight_resumed_and_debugged, step, count, accumulate)
    assert all(weights == results[0][0] for runs in results for weights in runs)
    assert [found["code"] for found in findings("straight")] == ["stand-in-batch"]
    assert findings("debug", "warning") + findings("debug", "error") == []


def samples_seen(name):
    seen = []

    def step(model, batch):
        seen.append(len(batch[0]))
        return (reduces_a_metric if name == "always" or (name == "in eval" and not model.training) else plain)(
            model, batch
        )

    make(step, rows(21), rows(8), epochs=1, run_dir="run").fit()
    return seen


@pytest.mark.parametrize(
    ("collectives", "expected"),
    [("never", [[8, 5, 8], [8]]), ("in eval", [[8, 5, 8], [8, 8]]), ("always", [[8, 5, 8], [8, 5, 8]])],
)
def test_only_a_step_that_communicates_gets_a_stand_in(collectives, expected):
    assert on_ranks(2, samples_seen, collectives) == expected
    assert [found["severity"] for found in findings("run")] == ["info"] * (collectives != "never")


def gather(tensor):
    dist.all_gather(parts := [torch.empty_like(tensor) for _ in range(2)], tensor.detach())
    return parts


def rows_after_a_sum(scores, is_last):
    dist.all_reduce(scores.detach().sum())
    return is_last and gather(scores)


def rows_only_at_the_end(scores, is_last):
    return is_last and gather(scores)


def a_sum_over_rows(scores, is_last):
    dist.all_reduce(scores.detach().clone())


def padded_rows(scores, is_last):
    longest = int(max(gather(torch.tensor(len(scores)))))
    gather(F.pad(scores, (0, 0, 0, longest - len(scores))))


def a_mean_as_wide_as_the_batch(scores, is_last):
    gather(scores.mean().repeat(8))


def sizes_run(send, validating):
    """The batches whose forward pass ran to its end, and the findings."""
    seen = []

    def step(model, batch):
        scores = model(batch[0])
        if model.training != validating:
            send(scores, is_last=validating or len(seen) == 1)
            seen.append(len(scores))
        return F.cross_entropy(scores, batch[1])

    (trainer := make(step, rows(29), rows(13, 2), epochs=1)).fit()
    return seen[-1], len(seen), [finding.code for finding in trainer.findings]


def short_batches():
    senders = (rows_after_a_sum, rows_only_at_the_end, a_sum_over_rows, padded_rows, a_mean_as_wide_as_the_batch)
    return [[sizes_run(send, validating) for send in senders] for validating in (False, True)]


def test_a_short_batch_is_filled_up_only_if_a_collective_needs_it():
    first, second = on_ranks(2, short_batches)
    assert first == [[(8, n, ["stand-in-batch"])] * 3 + [(8, n, [])] * 2 for n in (2, 1)]
    assert second == [[(8, n, [])] * 3 + [(5, n, [])] * 2 for n in (2, 1)]


def gathers_by_broadcast(model, batch):
    scores = model(batch[0])
    parts = [scores.detach().clone() if rank == dist.get_rank() else torch.empty_like(scores) for rank in range(2)]
    for rank, part in enumerate(parts):
        dist.broadcast(part, rank)
    dist.broadcast(scale := torch.ones(()), 1)
    return F.cross_entropy(scores / scale, batch[1]) + 0.1 * (scores @ torch.cat(parts).T).logsumexp(1).mean()


def preflight_errors():
    trainer = make(gathers_by_broadcast, rows(32), kind=DebugTrainer, epochs=1, deterministic=True)
    trainer.fit()  # `deterministic` fills new memory with NaN
    return [found.code for found in trainer.findings if found.severity == "error" or "trace" in found.code]


def test_preflight_clears_a_buffer_that_waits_for_a_broadcast_and_keeps_a_value():
    assert on_ranks(2, preflight_errors) == [[], []]


def fit_reducing(run_dir, **config):
    step = plain if join().is_alone else reduces_a_metric
    make(step, rows(77), rows(21, 2), epochs=2, run_dir=run_dir, **config).fit()


def test_a_stand_in_has_no_weight_in_training_or_in_validation():
    on_ranks(2, fit_reducing, "two")
    fit_reducing("one", accumulate=2)
    torch.testing.assert_close(weights("two"), weights("one"))
    for two, one in zip(lines("two", "metrics.jsonl"), lines("one", "metrics.jsonl"), strict=True):
        assert (two["loss"], two.get("val/loss", 0)) == pytest.approx((one["loss"], one.get("val/loss", 0)))


class Shards(IterableDataset):
    def __iter__(self):
        return iter(zip(*rows([11, 36][dist.get_rank()], dist.get_rank()).tensors, strict=True))


def fit_shards():
    (trainer := make(gathers_with_gradient, Shards(), epochs=2)).fit()
    return flat(trainer), len(trainer.history) if join().is_main else 10


def test_a_gathering_step_outlasts_a_shard_that_ends_early():
    first, second = on_ranks(2, fit_shards)
    assert first == second and first[1] == 10


def fail(train, val, config):
    try:
        make(gathers_with_gradient, rows(64, **train), rows(16, 2, **val), epochs=1, run_dir="run", **config).fit()
    except TrainingFailure as failure:
        return failure.findings[0].samples
    return None


@pytest.mark.parametrize(
    ("train", "val", "sample"),
    [({"spoiled": 28}, {}, 28), ({"unreadable": 44}, {}, 44), ({}, {"spoiled": 9}, 9), ({}, {"unreadable": 9}, 9)],
)
def test_a_gathering_step_that_fails_names_the_sample_and_replays_in_one_process(train, val, sample):
    for process in start_ranks(2, fail, train, val, {}):
        process.wait()
    [error] = findings("run", "error")
    assert (error["samples"], error["rank"]) == ([sample], 1)
    replay = make(gathers_with_gradient, rows(64, **train), rows(16, 2, **val)).replay("run")
    assert [(found.code, found.samples) for found in replay.findings] == [(error["code"], [sample])]
    assert not dist.is_initialized()


@pytest.mark.parametrize("fault", [{"spoiled": 12}, {"unreadable": 12}])
def test_a_gathering_step_can_be_skipped(fault):
    assert on_ranks(2, fail, fault, fault, {"on_failure": "skip"}) == [None, None]
    assert len(lines("run", "metrics.jsonl")) == 3
    assert [12] in [found["samples"] for found in findings("run", "warning")]


def fit_normalised(run_dir, count, kind=Trainer):
    alone = join().is_alone
    model = mlp(nn.BatchNorm1d(16))
    model = model if alone else nn.SyncBatchNorm.convert_sync_batchnorm(model)
    make(plain, rows(count), rows(21, 2), model, kind, 16 if alone else 8, epochs=2, run_dir=run_dir).fit()
    return "forward" in vars(model[1])


@pytest.mark.parametrize("count", [64, 72])
def test_sync_batch_norm_matches_one_large_batch(count):
    assert on_ranks(2, fit_normalised, "two", count, DebugTrainer) == [False, False]
    fit_normalised("one", count)
    two, one = weights("two"), weights("one")
    # The unbiased variance of a batch and its stand-in divides by 15 of 16, not by 7 of 8.
    torch.testing.assert_close(two.pop("1.running_var"), one.pop("1.running_var"), rtol=0.02 * (count % 16), atol=1e-5)
    torch.testing.assert_close(two, one)
    assert findings("two", "warning") == []


def fit_checkpointed(run_dir, reentrant):
    def step(model, batch):
        hidden = model[0](batch[0])
        for _ in range(2):  # the same weights in two segments
            hidden = checkpoint(model[1:3], hidden, use_reentrant=True) if reentrant else model[1:3](hidden)
        return F.cross_entropy(model[3](hidden), batch[1])

    make(step, rows(72), model=mlp(nn.Linear(16, 16)), accumulate=2, epochs=2, run_dir=run_dir).fit()


def test_reentrant_checkpointing_trains_as_the_plain_step_does():
    on_ranks(2, fit_checkpointed, "checkpointed", True)
    on_ranks(2, fit_checkpointed, "plain", False)
    torch.testing.assert_close(weights("checkpointed"), weights("plain"))


class OwnCheckpoint(torch.autograd.Function):
    @staticmethod
    def forward(context, layers, x):
        context.layers, context.x = layers, x
        return layers(x)

    @staticmethod
    def backward(context, grad):
        with torch.enable_grad():
            context.layers(x := context.x.detach().requires_grad_()).backward(grad)
        return None, x.grad


def fit_checkpointed_later(segment, gathers=False):
    calls = itertools.count()

    def step(model, batch):
        hidden = model[0](batch[0])
        scores = segment(model[1:], hidden) if next(calls) == 2 + dist.get_rank() else model[1:](hidden)
        return F.cross_entropy(scores, batch[1]) + (sum(differentiable.all_gather(scores)).mean() if gathers else 0)

    (trainer := make(step, rows(96), epochs=1)).fit()
    return flat(trainer)


def late_checkpoints():
    for gathers in (False, True):
        expected = fit_checkpointed_later(lambda layers, x: layers(x), gathers)
        for segment in (partial(checkpoint, use_reentrant=True), OwnCheckpoint.apply):
            assert fit_checkpointed_later(segment, gathers) == pytest.approx(expected)


def test_any_librarys_reentrant_checkpointing_may_begin_later_on_one_rank():
    on_ranks(2, late_checkpoints)


class Noise:
    def before_update(self, run):
        for parameter in run.model.parameters():
            parameter.grad += 0.1 * torch.randn_like(parameter)


class Langevin(torch.optim.SGD):
    def step(self):
        super().step()
        for parameter in self.param_groups[0]["params"]:
            parameter.data += 0.01 * torch.randn_like(parameter)


def fit_noisily():
    model, config = mlp(nn.Dropout(0.1)), {"seed": 0, "epochs": 3, "run_dir": "run"}
    optimizer = Langevin(model.parameters(), 0.1)
    (trainer := linear(model=model, optimizer=optimizer, batch_size=5, callbacks=[Noise()], config=config)).fit()
    return flat(trainer)


def test_random_numbers_in_the_update_are_the_same_on_all_ranks():
    first, second = on_ranks(2, fit_noisily)
    assert first == second


class Cached(nn.Module):
    """Its cache grows with the largest batch that this rank has seen."""

    def __init__(self):
        super().__init__()
        self.register_buffer("cache", None, persistent=False)
        self.register_buffer("edges", torch.eye(16).to_sparse(), persistent=False)
        self.register_buffer("scale", torch.ones(1).to(torch.float8_e4m3fn), persistent=False)
        self.register_buffer("phase", torch.ones(2, dtype=torch.complex128), persistent=False)

    def forward(self, x):
        if self.cache is None or len(self.cache) < len(x):
            self.cache = torch.ones(len(x), 1)
        return (self.edges @ x.T).T * self.cache[: len(x)] * self.scale.float()


def fit_cached(run_dir, accumulate):
    batches = [range(2), range(2, 5), range(5, 9), range(9, 18), range(18, 24)]
    loader = DataLoader(rows(24), batch_sampler=batches)
    config = {"epochs": 2, "run_dir": run_dir, "accumulate": accumulate}
    linear(model=mlp(Cached()), train_loader=loader, val_loader=loader, config=config).fit()


def test_buffers_may_be_sparse_or_grow_on_one_rank_only():
    on_ranks(2, fit_cached, "two", 1)
    fit_cached("one", 2)
    torch.testing.assert_close(weights("two"), weights("one"))
