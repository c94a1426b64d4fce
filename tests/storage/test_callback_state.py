"""What a callback's state holds comes back as what it was, or is named within the first steps."""

import argparse
import copy
import dataclasses
import datetime
import enum
import functools
import json
import logging
import random
import shelve
import threading
from collections import Counter, OrderedDict, UserDict, defaultdict, deque, namedtuple
from fractions import Fraction
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from helpers import assert_identical, linear
from omegaconf import OmegaConf
from torch import nn
from torch.optim import swa_utils
from torch.utils.data import DataLoader, TensorDataset

from trainkit.storage import codec


class Keeper:
    """Starts with `state`, which `change` may replace after each step."""

    def __init__(self, state=None, change=None):
        self.state, self.change = state, change

    def on_step(self, run, metrics):
        if self.change:
            self.state = self.change(self.state, run)

    def state_dict(self):
        return {"state": self.state}

    def load_state_dict(self, saved):
        self.state = saved["state"]


def fitted(callback, model=None, **config):
    trainer = linear(model=model, callbacks=[callback], config=config)
    trainer.fit()
    return trainer


def round_trip(saved, live=None, run="run", made_in_run=False):
    maker = Keeper(None, lambda *_: saved) if made_in_run else Keeper(saved)
    first = fitted(maker, max_steps=2, run_dir=run)
    second = fitted(keeper := Keeper(live), max_steps=2, resume=run)
    assert first.findings == second.findings == []
    return keeper.state


class Stage(enum.Enum):
    WARM, COLD = "warm", "cold"


def test_containers_and_values_keep_their_types():
    class Level(enum.IntFlag):
        LOW, HIGH = 1, 2

    @dataclasses.dataclass
    class Best:
        loss: float

    class Options(dict):
        pass

    values = [
        defaultdict(list, {1: [2]}),
        OrderedDict(b=1, a=2),
        deque([1, (2,)], maxlen=3),
        Counter("aab"),
        {1, frozenset({2})},
        SimpleNamespace(a=Stage.COLD),
        argparse.Namespace(rate=0.1),
        Level.LOW | Level.HIGH,
        {Stage.WARM: Best(0.5)},
        namedtuple("Pair", "x y")(1, 2),
        Options(a=1),
        *(range(1, 9, 2), 1j, Fraction(1, 3), bytearray(b"ab"), torch.device("cpu"), np.float16(2), np.str_("")),
        *(datetime.datetime(2020, 1, 2, 3), datetime.timedelta(1, 2)),
    ]
    loaded = round_trip(values)
    assert loaded == values and list(map(type, loaded)) == list(map(type, values))
    assert (loaded[0].default_factory, loaded[2].maxlen) == (list, 3)


def test_arrays_of_any_dtype_come_back():
    arrays = [np.zeros((0, 2)), np.array([(1, 2.0)], [("a", "i4"), ("b", "f8")]), np.array([[1], "a"], object)]
    arrays += [np.arange(6).reshape(2, 3).T, np.array(["ab"]), np.array(3), np.array(["2020"], "datetime64[D]")]
    for loaded, array in zip(round_trip(arrays), arrays, strict=True):
        assert (loaded.dtype, loaded.shape, loaded.tolist()) == (array.dtype, array.shape, array.tolist())


def test_what_is_code_comes_from_the_program():
    def build():
        return [defaultdict(lambda: defaultdict(lambda: 7)), UserDict(), functools.partial(abs), logging.getLogger()]

    saved, live = build(), build()
    saved[0]["a"]["b"] += 1
    saved[1]["c"] = 2
    loaded = round_trip(saved, live)
    assert (loaded[0]["a"]["b"], loaded[0]["a"]["new"], loaded[0]["new"]["new"]) == (8, 7, 7)
    assert (type(loaded[1]), loaded[1:]) == (UserDict, [{"c": 2}, *live[2:]])


def test_generators_go_on_where_they_were():
    def draw(generators):
        return [torch.rand(1, generator=generators[0]).item(), *(generator.random() for generator in generators[1:])]

    saved = [torch.Generator().manual_seed(1), random.Random(2), np.random.RandomState(3), np.random.default_rng(4)]
    draw(saved)
    assert draw(round_trip(saved)) == draw(saved)


def test_an_object_of_the_users_own_comes_back():
    class Meter:
        def __init__(self, total):
            self.total = total

    live = Meter(0)
    loaded = round_trip([Meter(1), Meter(2)], [live], made_in_run=True)
    assert loaded[0] is live and [(type(meter), meter.total) for meter in loaded] == [(Meter, 1), (Meter, 2)]


def test_no_other_class_is_made_from_a_checkpoint():
    node = {"$": "object", "module": "threading", "name": "Thread", "fields": {}}
    decoder = codec.Decoder(None, shared={})
    assert (decoder(node, None, "path"), list(decoder.lost)) == (None, ["path"])


class Box:
    def __init__(self, **fields):
        vars(self).update(fields)


def test_a_mapping_of_the_users_own_comes_back_and_leaves_the_programs_alone():
    class Attributes(dict):
        def __init__(self, **items):
            super().__init__(items)
            self.__dict__ = self

    class Recent(OrderedDict):
        def __init__(self, size, **items):
            super().__init__(items)
            self.size = size

    live = [Attributes(a=0), Recent(1, a=0), UserDict(a=0)]
    loaded = round_trip([Attributes(a=1), Recent(2, a=1), UserDict(a=1)], live)
    assert (loaded, live) == ([{"a": 1}] * 3, [{"a": 0}] * 3)
    assert list(map(type, loaded)) == list(map(type, live))
    assert (loaded[0].a, vars(loaded[0]) is loaded[0], loaded[1].size) == (1, True, 2)


def test_a_resume_writes_to_no_shelf_and_no_config():
    saved, live = (OmegaConf.create({"rate": rate}, flags={"readonly": True}) for rate in (1, 2))
    with shelve.open("shelf") as shelf:
        shelf["a"] = 1
        fitted(Keeper([shelf, saved]), max_steps=2, run_dir="run")
        shelf["b"] = 2
        fitted(keeper := Keeper([shelf, live]), max_steps=2, resume="run")
        assert (dict(shelf), keeper.state[0]) == ({"a": 1, "b": 2}, {"a": 1}) and keeper.state[1] is live


@pytest.mark.parametrize("kind", [Box, argparse.Namespace])
def test_a_setting_that_the_run_left_alone_has_todays_value(kind):
    def count(args, run):
        args.seen += 1
        return args

    fitted(Keeper(kind(decay=0.9, sizes=[1], seen=0), count), max_steps=2, run_dir="run")
    for steps in (3, 4):
        resumed = fitted(keeper := Keeper(kind(decay=0.5, sizes=[2], seen=0), count), max_steps=steps, resume="run")
        told = [found.code for found in resumed.findings if "['state'].decay" in found.message]
        assert told == ["settings-changed"] * (steps == 3)
        assert vars(keeper.state) == {"decay": 0.5, "sizes": [2], "seen": steps}


def test_a_schedulers_settings_have_todays_values():
    class Constant(torch.optim.lr_scheduler.LRScheduler):
        def __init__(self, optimizer, args):
            self.args = args
            super().__init__(optimizer)

        def get_lr(self):
            return [0.1 if self.last_epoch < 3 else self.args.later]

    def rates(later, **config):
        optimizer = torch.optim.SGD((model := nn.Linear(4, 3)).parameters(), 0.1)
        scheduler = Constant(optimizer, argparse.Namespace(later=later))
        (trainer := linear(model=model, optimizer=optimizer, scheduler=scheduler, config=config)).fit()
        return trainer.history["lr"]

    rates(0.01, max_steps=2, run_dir="run")
    assert rates(0.02, max_steps=4, resume="run")[-1] == 0.02


def test_objects_that_have_changed_places_keep_their_own_settings():
    def stages():
        return Keeper([Box(rate=1), Box(rate=2), Box(rate=3)], lambda state, run: [Box(rate=-run.step), *state[:-1]])

    fitted(first := stages(), max_steps=1, run_dir="run")
    fitted(second := stages(), max_steps=1, resume="run")
    assert [box.rate for box in second.state] == [box.rate for box in first.state] == [-1, 1, 2]


@pytest.mark.parametrize(("value", "lost"), [(1.0, False), (2.0, True)])
def test_data_beside_a_loader_is_not_saved_but_state_is(value, lost):
    def note(data, run):
        data.losses[run.step] = 1
        return data

    def keeper(value):
        x = torch.full((1 << 22,), value)
        return Keeper(Box(x=x, losses=np.zeros(1 << 18), loader=DataLoader(TensorDataset(x))), note)

    fitted(keeper(1.0), max_steps=2, run_dir="run")
    assert sum(file.stat().st_size for file in Path("run").glob("checkpoints/*/*")) < 3 << 20
    resumed = fitted(second := keeper(value), max_steps=3, resume="run")
    assert (second.state.x[0], second.state.losses.sum()) == (value, 3)
    assert any(found.severity == "warning" and "['state'].x" in found.message for found in resumed.findings) == lost


def test_a_checkpoint_cannot_choose_code_to_call():
    calls = []

    @dataclasses.dataclass
    class Hook:
        def __call__(self, *arguments):
            calls.append("hook")

    class Table(dict):
        def __setitem__(self, key, value):
            calls.append("item")

    class Guarded:
        level = property(lambda self: calls.append("get"), lambda self, value: calls.append("set"))

    class Open(enum.Enum):
        A = 1

        @classmethod
        def _missing_(cls, value):
            calls.append("missing")

    encode, decode = codec.Encoder(), codec.Decoder(None, shared={})
    assert decode(encode(Table(a=1))) == {"a": 1}
    decode(encode(Guarded()) | {"fields": {"level": 1}}, Guarded())
    decode(encode(Open.A) | {"member": "B", "value": 2})
    module = encode(nn.ReLU())
    for edited in (
        module | {"changes": encode({"buffers": {}, "attributes": {"_forward_hooks": {0: Hook()}}})},
        module | {"changes": encode({"buffers": {"act": {"value": Hook(), "persistent": None}}, "attributes": {}})},
        module | {"blueprint": module["blueprint"] | {"attributes": encode({"forward": Hook()})}},
    ):
        with pytest.raises(ValueError, match="Hook"):
            decode(edited)
    assert calls == []


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Linear(8, 3))


def average(state, run):
    state = swa_utils.AveragedModel(run.model).eval() if state is None else state
    state.update_parameters(run.model)
    return state


def copy_once(state, run):
    return copy.deepcopy(run.model).requires_grad_(False) if run.step == 2 else state


@pytest.mark.parametrize(
    ("start", "change"),
    [
        (swa_utils.AveragedModel, average),
        (lambda m: None, average),
        (lambda m: None, copy_once),
        (lambda m: m, copy_once),
    ],
)
def test_a_module_comes_back_whenever_it_was_made(start, change):
    def run(**config):
        trainer = fitted(keeper := Keeper(start(model := network()), change), model, **config)
        assert trainer.findings == []
        modes = [[m.training for m in keeper.state.modules()], [p.requires_grad for p in keeper.state.parameters()]]
        return model.state_dict(), keeper.state.state_dict(), modes

    run(max_steps=3, run_dir="run")
    assert_identical(run(max_steps=6, resume="run"), run(max_steps=6))


def test_a_module_comes_back_with_its_plain_attributes():
    saved, live = nn.GRU(2, 2), nn.GRU(2, 2)
    saved.updates, saved.scores = 3, [torch.ones(2)]
    assert round_trip(saved, live) is live
    assert_identical([live.updates, live.scores, live(torch.ones(1, 2))], [3, saved.scores, saved(torch.ones(1, 2))])


def test_a_probe_with_its_own_optimizer_resumes_exactly():
    def train(state, run):
        state.optimizer.zero_grad()
        (state.probe(run.model.weight.detach()) * state.scale).square().sum().backward()
        state.optimizer.step()
        state.scheduler.step()
        return state

    def run(**config):
        torch.manual_seed(0)
        probe, scale = nn.Linear(4, 1), nn.Parameter(torch.ones(()))
        optimizer = torch.optim.Adam([*probe.parameters(), scale], 0.1)
        scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 0.9**step)
        state = SimpleNamespace(probe=probe, scale=scale, optimizer=optimizer, scheduler=scheduler)
        assert fitted(Keeper(state, train), **config).findings == []
        return probe.state_dict(), scale

    run(max_steps=3, run_dir="run")
    assert_identical(run(max_steps=6, resume="run"), run(max_steps=6))


def test_the_runs_own_objects_are_not_stored_again():
    def hold(state, run):
        return [run.model, run.optimizer, run.model.weight]

    assert fitted(Keeper(None, hold), max_steps=3, run_dir="run").findings == []
    resumed = fitted(keeper := Keeper(), max_steps=3, resume="run")
    assert list(map(id, keeper.state)) == list(map(id, hold(None, resumed)))


def test_a_callback_may_save_all_its_attributes():
    class Everything:
        def on_start(self, run):
            self.run = run

        def state_dict(self):
            return vars(self)

        def load_state_dict(self, saved):
            vars(self).update(saved)

    first, second = fitted(Everything(), max_steps=3, run_dir="run"), fitted(Everything(), max_steps=5, resume="run")
    assert first.findings == [] and all(finding.severity == "info" for finding in second.findings)


def reported(trainer):
    return [(finding.code, finding.severity, finding.step, *finding.where) for finding in trainer.findings]


@pytest.mark.parametrize(
    ("keeper", "step", "path"),
    [
        (lambda: Keeper({"locks": [threading.Lock(), threading.Lock()]}), 0, "['locks'][0]"),
        (lambda: Keeper(None, lambda state, run: iter([1])), 1, ""),
        (lambda: Keeper(None, lambda state, run: state or torch.optim.SGD(run.model.parameters())), 1, ""),
        (lambda: Keeper(None, lambda state, run: iter([1]) if run.step > 5 else None), 9, ""),
    ],
)
def test_what_cannot_come_back_is_named_early_and_again_on_resume(keeper, step, path):
    trainer = fitted(keeper(), max_steps=9, run_dir="run")
    assert reported(trainer) == [("unsaved-state", "warning", step, f"callback Keeper['state']{path}")]
    resumed = fitted(keeper(), max_steps=9, resume="run").findings[0]
    assert (resumed.code, resumed.severity) == ("inexact-resume", "warning")
    assert f"callback Keeper['state']{path}" in resumed.message


def test_a_state_that_holds_itself_is_named():
    state = []
    state.append(state)
    assert reported(fitted(Keeper(state), max_steps=2))[0][3] == "callback Keeper['state'][0]"


@pytest.mark.parametrize(("ready", "named"), [(1, False), (5, True)])
def test_a_state_dict_that_raises_is_named_once_the_callback_has_seen_a_step(ready, named):
    class Late(Keeper):
        def on_step(self, run, metrics):
            if run.step == ready:
                self.best = 1

        def state_dict(self):
            return {"best": self.best}

        def load_state_dict(self, saved):
            vars(self).update(saved)

    assert (
        reported(fitted(Late(), max_steps=6, run_dir="run"))
        == [("unsaved-state", "warning", 1, "callback Late")] * named
    )
    assert fitted(Late(), max_steps=6, resume="run").callbacks[0].best == 1


def test_a_callback_that_cannot_load_is_named():
    class OneWay:
        def state_dict(self):
            return {}

    assert reported(fitted(OneWay(), max_steps=2)) == [("unsaved-state", "warning", 0, "callback OneWay")]


def test_a_checkpoint_says_that_it_has_format_2():
    fitted(Keeper(), max_steps=1, run_dir="run")
    assert json.loads(Path("run/checkpoints/step-00000001/manifest.json").read_text())["format"] == 2


def test_one_object_in_two_places_comes_back_as_one():
    def build():
        held = [[1], {"a": 1}, {1}, deque([1]), torch.ones(2), np.ones(2), SimpleNamespace(), nn.Linear(1, 1)]
        return held, tuple(held)

    for live in (None, build()):
        first, second = round_trip(build(), live, run=f"run-{live is None}")
        assert list(map(id, first)) == list(map(id, second))


def test_two_objects_that_began_as_one_come_back_as_two():
    class Meter:
        def __init__(self, total):
            self.total = total

    assert [meter.total for meter in round_trip([Meter(1), Meter(2)], [Meter(0)] * 2, made_in_run=True)] == [1, 2]


def test_views_of_one_memory_come_back_as_views():
    def build():
        flat, array = torch.arange(12.0), np.arange(6.0)
        views = [flat[8:].view(2, 2).T, flat[2:9:3], flat.view(torch.int32)[1], flat.numpy()[4:], flat]
        return [*views, array[2:], array[:4].reshape(2, 2).T, torch.from_numpy(array[1:3])]

    expected, loaded = build(), round_trip(build())
    for views in (expected, loaded):
        views[4] *= 2
        views[6] *= 3
    assert [(v.dtype, v.tolist()) for v in loaded] == [(v.dtype, v.tolist()) for v in expected]


def test_a_view_of_the_model_and_a_list_of_two_callbacks_stay_so():
    def run(**config):
        def hold(state, run):
            return state or [run.model[0].weight.data[1:], run.model[1].running_mean, log]

        log, model = [], network()
        keepers = [Keeper(None, hold), Keeper(log, lambda state, run: state.append(run.step) or state)]
        linear(model=model, callbacks=keepers, config=config).fit()
        return keepers[0].state

    run(max_steps=2, run_dir="run")
    assert_identical(run(max_steps=4, resume="run"), run(max_steps=4))


@pytest.mark.parametrize("as_dict", [False, True])
def test_a_callbacks_optimizer_is_matched_by_name(as_dict):
    class Probe:
        def __init__(self, order):
            torch.manual_seed(0)
            self.layers = nn.Sequential(*(nn.Linear(4, 4, bias=False) for _ in range(3)))
            self.listed = [*self.layers.parameters()][::order]
            groups = [{"params": [*self.layers[:2].parameters()][::order]}, {"params": self.layers[2].weight, "lr": 1}]
            self.optimizer = torch.optim.Adam(groups[::order], 0.1)
            self.scheduler = torch.optim.lr_scheduler.LambdaLR(self.optimizer, [lambda n: 0.9**n, lambda n: 1][::order])

        def on_step(self, run, metrics):
            self.optimizer.zero_grad()
            self.layers(run.model.weight.detach()).square().sum().backward()
            self.optimizer.step()
            self.scheduler.step()

        def state_dict(self):
            parts = {name: getattr(self, name) for name in ("layers", "optimizer", "scheduler")}
            return {name: part.state_dict() if as_dict else part for name, part in parts.items()}

        def load_state_dict(self, saved):
            for name, state in saved.items() if as_dict else ():
                getattr(self, name).load_state_dict(state)

    fitted(Probe(1), max_steps=2, run_dir="run")
    resumed = Probe(-1)
    assert fitted(resumed, max_steps=4, resume="run").findings == []
    fitted(straight := Probe(-1), max_steps=4)
    assert_identical(*([p.layers.state_dict(), p.optimizer.state_dict()] for p in (resumed, straight)))


@pytest.mark.parametrize(
    ("saved", "live", "totals", "warned"),
    [
        ([1, 2], [2], [4], False),
        ([1, 2], [2, 1], [4, 2], False),
        ([1], [3, 1], [0, 2], False),
        ([1, 2], [3, 4], [2, 4], False),
        ([1, 2], [3], [2], True),
        ([1, 1], [1], [2], True),
    ],
)
def test_callbacks_of_one_class_are_told_apart_by_their_attributes(saved, live, totals, warned):
    def run(rates, **config):
        keepers = [Keeper(0, lambda state, run, rate=rate: state + rate) for rate in rates]
        for keeper, rate in zip(keepers, rates, strict=True):
            keeper.rate, keeper.born = rate, random.SystemRandom().random()
        (trainer := linear(callbacks=keepers, config={"max_steps": 2} | config)).fit()
        return [keeper.state for keeper in keepers], [(f.code, f.severity) for f in trainer.findings]

    run(saved, run_dir="run")
    assert run(live, resume="run") == (totals, [("inexact-resume", "warning")] * warned)
