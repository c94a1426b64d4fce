"""Gradients that travel in one message, and in many buckets, give the weights of one process that accumulates."""

import contextlib
from unittest import mock

import pytest
import torch
import torch.distributed.nn.functional as differentiable
import torch.nn.functional as F
from helpers import assert_identical, linear
from processes import on_ranks
from torch import nn
from torch.utils.checkpoint import checkpoint

from trainkit import TrainingFailure
from trainkit.parallel import buckets, collectives, messages, ranks
from trainkit.parallel.ranks import join

pytestmark = pytest.mark.slow


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.words = nn.Embedding(3, 4, sparse=True)
        self.table = nn.Parameter(torch.randn(3, 4))
        self.first, self.middle, self.rare = nn.Linear(4, 8), nn.Linear(8, 8), nn.Linear(8, 8)
        self.conv = nn.Conv2d(2, 2, 2).to(memory_format=torch.channels_last)
        self.head, self.spare = nn.Linear(8, 3), nn.Linear(8, 3)


def loss_of(model, hidden, batch):
    return F.cross_entropy(model.head(hidden.tanh()), batch[1])


def plain(model, batch):
    return loss_of(model, model.middle(model.first(batch[0])), batch)


def sometimes(model, batch):
    """A layer and a metric that come and go, on each rank by itself."""
    hidden = model.first(batch[0])
    if torch.rand(()) < 0.3:
        return {"loss": loss_of(model, model.rare(hidden), batch), "rare": hidden.mean(), "tokens": 2**40 + 1}
    return loss_of(model, hidden, batch)


def reentrant(model, batch):
    hidden = model.first(batch[0])
    for _ in range(2):
        hidden = checkpoint(model.middle, hidden, use_reentrant=True) if batch[0][0, 0] > 1 else model.middle(hidden)
    return loss_of(model, hidden, batch)


def sparse(model, batch):
    """A declared sparse gradient that is now and then missing or dense, and one that nothing declares."""
    x = batch[0] + F.embedding(batch[1], model.table, sparse=True)
    x = x + model.words(batch[1]) if torch.rand(()) < 0.5 else x
    return plain(model, [x, batch[1]]) + (model.words.weight.square().sum() if torch.rand(()) < 0.1 else 0)


def channels_last(model, batch):
    hidden = model.first(batch[0])
    return loss_of(model, hidden + model.conv(hidden.view(-1, 2, 2, 2)).mean(), batch)


def gathering(model, batch):
    """Its backward pass has a collective, before which the ranks finish different buckets."""
    hidden = model.middle(model.first(batch[0]))
    if not join().is_alone:
        hidden = hidden + 0 * sum(differentiable.all_gather(hidden))
    return loss_of(model, checkpoint(model.rare, hidden, use_reentrant=True) if batch[0][0, 0] > 1 else hidden, batch)


def thaw(model):
    model.first.requires_grad_(True)


def freeze_and_cast(model):
    model.spare.requires_grad_(False).double()


PROGRAMS = {
    **{step.__name__: {"step": step} for step in (sometimes, reentrant, sparse, channels_last, gathering)},
    "thawed by the optimizer": {"step": plain, "change": thaw},
    "thawed in fp16": {"step": plain, "change": thaw, "precision": "fp16"},
    "cast": {"step": plain, "change": freeze_and_cast},
}


def in_small_buckets():
    return mock.patch.multiple(buckets, FIRST_BYTES=64, BUCKET_BYTES=64)


@contextlib.contextmanager
def as_on_a_cluster():
    with in_small_buckets(), mock.patch.object(ranks, "FEW_RANKS", 1), mock.patch.object(messages, "FEW_RANKS", 1):
        yield


def fit(step, change=None, **config):
    """The weights and the log, and in each step the kind of every gradient."""
    torch.manual_seed(0)
    model, x, kinds = Net(), torch.randn(112, 4), []
    model.first.requires_grad_(change is not thaw)

    def after_update(*_):
        kinds.append([p.grad if p.grad is None else p.grad.is_sparse or p.grad.stride() for p in model.parameters()])
        if change and len(kinds) == 3:
            change(model)

    config = {"seed": 0, "accumulate": 3 // join().size, "epochs": 1} | config
    trainer = linear(x, model=model, step_fn=step, config=config)
    trainer.optimizer.register_step_post_hook(after_update)
    trainer.fit()
    return model.state_dict(), list(trainer.history) if join().is_main else None, kinds


def fit_all():
    results = []
    for layout in (contextlib.nullcontext, as_on_a_cluster):
        with layout():
            results.append({name: fit(**program) for name, program in PROGRAMS.items()})
            for name in ("sometimes", "reentrant", "sparse"):
                folder = f"{name}-{len(results)}"
                fit(**PROGRAMS[name], run_dir=folder, max_steps=5, epochs=None)
                resumed, straight = fit(**PROGRAMS[name], resume=folder), results[-1][name]
                assert_identical(resumed[0], straight[0])
                assert resumed[1] == straight[1]
    return results


def test_three_ranks_match_one_process_and_resume_exactly():
    first, *others = on_ranks(3, fit_all)
    for name, program in PROGRAMS.items():
        weights, rows, kinds = fit(**program)
        tolerance = 1e-2 if "fp16" in name else 1e-5
        for layout, results in enumerate(first):
            torch.testing.assert_close(results[name][0], weights, rtol=tolerance, atol=tolerance)
            assert results[name][1] == [pytest.approx(row, rel=tolerance) for row in rows], name
            assert results[name][2] == kinds, name
            assert {row["tokens"] for row in results[name][1] if "tokens" in row} <= {2**40 + 1}
            for other in others:
                assert_identical(other[layout][name][0], results[name][0])


def sent_before_the_pass_ends():
    """In each step, the collectives that began before the first layer had its gradient. One layer is never used."""
    model, sent, early = nn.Sequential(*(nn.Linear(4, 4) for _ in range(4))), [], []
    model[-1].spare = nn.Linear(4, 4)
    model.register_forward_hook(lambda *_: sent.clear())
    model[0].weight.register_hook(lambda _: early.append(len(sent)))
    with in_small_buckets(), collectives.listening(sent.append):
        linear(torch.randn(80, 4), model=model, config={"max_steps": 4}).fit()
    return early


def graphs_of_a_compiled_model():
    graphs, model = [], nn.Sequential(nn.Linear(4, 600), nn.Linear(600, 600), nn.Linear(600, 600))
    compiled = torch.compile(model, backend=lambda graph, _: graphs.append(graph) or graph)
    linear(model=compiled, config={"max_steps": 1}).fit()
    return len(graphs)


def in_bfloat16():
    """Each rank's loss is off the grid of bf16, and so is their mean."""
    model = nn.Linear(4, 3).bfloat16()

    def step(model, batch):
        loss = model(batch[0].bfloat16()).float().sum() * 0 + (1000.125, 3.0625)[join().rank]
        return {"loss": loss, "loss_count": (1001, 257)[join().rank]}

    (trainer := linear(model=model, step_fn=step, config={"max_steps": 2})).fit()
    return [row["loss"] for row in trainer.history]


class Decay:
    """It changes the gradients in place, with autograd on, and keeps them."""

    def on_start(self, run):
        self.kept = []

    def before_update(self, run):
        run.model.bias.grad += 0.1 * run.model.bias
        self.kept.append((run.model.weight.grad, run.model.weight.grad.clone()))


def kept_gradients():
    linear(callbacks=[callback := Decay()]).fit()
    return [torch.equal(*pair) and not pair[0].requires_grad for pair in callback.kept]


def with_other_shapes():
    with pytest.raises(TrainingFailure) as failure:
        linear(model=nn.Linear(4, 3 + join().rank)).fit()
    return str(failure.value.__cause__)


def on_two_ranks():
    cases = sent_before_the_pass_ends, graphs_of_a_compiled_model, in_bfloat16, kept_gradients, with_other_shapes
    return {case.__name__: case() for case in cases}


@pytest.fixture(scope="module")
def found(tmp_path_factory):
    with contextlib.chdir(tmp_path_factory.mktemp("averaging")):
        return on_ranks(2, on_two_ranks)[0]


def test_buckets_leave_during_the_backward_pass(found):
    first, *later = found["sent_before_the_pass_ends"]
    assert first == 0 and min(later) >= 4  # the first step looks for the user's own collectives


def test_a_compiled_graph_is_cut_so_that_they_can(found):
    assert found["graphs_of_a_compiled_model"] == 2


def test_losses_and_counts_stay_exact_beside_gradients_in_bfloat16(found):
    assert found["in_bfloat16"] == pytest.approx([(1000.125 * 1001 + 3.0625 * 257) / 1258] * 2, rel=1e-14)


def test_a_callback_may_change_gradients_and_keep_them(found):
    assert found["kept_gradients"] == [True] * 3


def test_a_parameter_that_differs_between_the_ranks_is_named(found):
    error = found["with_other_shapes"]
    assert "weight is torch.float32[3, 4]" in error and "[4, 4] with strides [4, 1] on the CPU on rank 1" in error
