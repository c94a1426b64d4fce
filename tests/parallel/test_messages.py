"""What the ranks send in a healthy step, and that the flags which travel with the gradients still act."""

import os
import signal
from collections import Counter
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from helpers import linear
from processes import on_ranks
from torch import nn

from trainkit import Babysitter, Interrupted, TrainingFailure
from trainkit.engine import Totals
from trainkit.parallel import collectives
from trainkit.parallel.notes import Notes
from trainkit.parallel.ranks import join

pytestmark = pytest.mark.slow

STEPS = 12


def table(rows=800):
    return torch.randn(rows, 4, generator=torch.Generator().manual_seed(0))


def messages(*callbacks, config=None, **arguments):
    """Of each step after the first two: how many collectives this rank called, and how many objects it pickled."""
    trainer = linear(table(), callbacks=callbacks, config={"max_steps": STEPS} | (config or {}), **arguments)
    updates, sent, pickled = [], Counter(), Counter()
    trainer.optimizer.register_step_post_hook(lambda *_: updates.append(None))
    to_tensor = dist.distributed_c10d._object_to_tensor

    def noting_pickles(*arguments):
        pickled[len(updates)] += 1
        return to_tensor(*arguments)

    with (
        collectives.listening(lambda _: sent.update([len(updates)])),
        mock.patch.object(dist.distributed_c10d, "_object_to_tensor", noting_pickles),
    ):
        trainer.fit()
    return {(sent[step], pickled[step]) for step in range(2, STEPS)}


class Watches:
    def on_step(self, run, metrics):
        pass


class Validates:
    def on_validation(self, run, metrics):
        pass


def with_a_metric(model, batch):
    return {"loss": F.cross_entropy(model(batch[0]), batch[1]), "mean": batch[0].mean()}


def with_a_spare_layer():
    model = nn.Linear(4, 3)
    model.spare = nn.Linear(2, 2)
    return model


def messages_of_programs():
    stream = list(zip(table().split(4), (torch.arange(800) % 3).split(4), strict=True))
    large = nn.Sequential(nn.Linear(4, 600), nn.Linear(600, 600), nn.Linear(600, 3))
    return {
        "plain": messages(),
        "metrics and accumulation": messages(step_fn=with_a_metric, config={"accumulate": 3, "clip_norm": 0.1}),
        "unused parameters": messages(model=with_a_spare_layer()),
        "average": messages(config={"ema": 0.9, "precision": "bf16"}),
        "Babysitter": messages(Babysitter(frequency=1)),
        "callback of validations": messages(Validates()),
        "callback": messages(Watches()),
        "callback on one rank": messages(*[Watches()][: join().rank]),
        "strict Babysitter": messages(Babysitter(frequency=1), config={"checks": {"strict": True}}),
        "stream": messages(train_loader=stream),
        "shards": messages(train_loader=stream[join().rank :: 2]),
        "two buckets": messages(model=large),
    }


def test_a_healthy_step_sends_its_gradients_and_little_else():
    more = {"callback": 2, "callback on one rank": 2, "strict Babysitter": 2, "stream": 2, "shards": 2}
    more["two buckets"] = 3  # the note travels beside them
    for found in on_ranks(2, messages_of_programs):
        assert found == {name: {(more.get(name, 1), 0)} for name in found}


def ended_by(act, when, *callbacks, **config):
    """Lets the last rank `act` in step 4, and gives how and when the run ended, and the steps that were saved."""
    seen = []

    class Holder:
        def on_start(self, run):
            seen.append(run)

    def act_in(place):
        if place == when and join().rank and seen[0].step == (3 if place == "forward" else 4):
            act(seen[0])

    def step(model, batch):
        act_in("forward")
        return with_a_metric(model, batch)

    trainer = linear(table(), step_fn=step, callbacks=[Holder(), *callbacks], config={"max_steps": 8} | config)
    trainer.optimizer.register_step_post_hook(lambda *_: act_in("update"))
    ending = None
    try:
        trainer.fit()
    except (Interrupted, TrainingFailure) as error:
        ending = type(error)
    return ending, sorted(int(path.name[5:]) for path in trainer.run_dir.glob("checkpoints/step-*"))


def terminate(_):
    os.kill(os.getpid(), signal.SIGTERM)


def endings():
    return [
        ended_by(terminate, "forward"),
        ended_by(terminate, "update"),
        ended_by(terminate, "update", Watches()),
        ended_by(lambda run: run.stop(), "forward"),
        ended_by(lambda run: run.save(), "forward"),
    ]


def test_one_ranks_flag_acts_on_all_and_waits_a_step_only_if_the_gradients_have_left():
    expected = [(Interrupted, [4]), (Interrupted, [5]), (Interrupted, [4]), (None, [4]), (None, [4, 8])]
    assert on_ranks(2, endings) == [expected] * 2


def test_the_notes_of_many_ranks_add_up_exactly_as_their_totals_do():
    values = (torch.randn(1024, 2, dtype=torch.float64) * 1e6).tolist()
    notes = Notes(torch.device("cpu"))
    notes.make_room([["loss"]])
    rows = [notes.write([("loss", *pair)], [False, rank == 700]) for rank, pair in enumerate(values)]
    sums, flags, _ = notes.read(torch.stack(rows), 0.0)
    assert sums == Totals.merged(Totals(loss=(value * weight, weight)) for value, weight in values)
    assert flags[:2] == [False, True]
