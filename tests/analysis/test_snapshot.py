import itertools
import tempfile
from collections import deque
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from helpers import assert_identical
from torch import nn

from trainkit.analysis import copies, snapshot
from trainkit.analysis.sandbox import sandbox


@pytest.fixture
def little_room(monkeypatch):
    """So that a megabyte stands for a dataset of gigabytes."""
    monkeypatch.setattr(snapshot, "_BYTES_IN_MEMORY", 1000)
    monkeypatch.setattr(snapshot, "_BYTES_COPIED", 1000)


@pytest.fixture
def copied(monkeypatch):
    """The paths of the regions that get copied."""
    paths, copy = [], copies.Region.copy
    monkeypatch.setattr(copies.Region, "copy", lambda self, *shelf: (paths.append(self.path), copy(self, *shelf)))
    return paths


@pytest.mark.parametrize("rows", [10, 100_000, 2_000_000], ids=["small", "in memory", "on disk"])
def test_tensors_and_arrays_come_back_however_they_were_written(rows):
    held = {"data": torch.zeros(rows, 3), "numpy": torch.zeros(rows), "array": np.zeros((rows, 2))[::-1, 1]}
    with sandbox(held):
        held["data"].data[7, 1] = 1
        held["numpy"].numpy()[3] = 1
        held["array"][5] = 1
    assert not any(values.any() for values in held.values())


WRITES = {
    "index": lambda t: t.__setitem__(5, 1),
    "view": lambda t: t[5:7].add_(1),
    "data": lambda t: t.data[5:].__iadd__(1),
    "out": lambda t: torch.ones(2, out=t[5:7]),
    "foreach": lambda t: torch._foreach_add_([t[9:]], 1),
    "init": lambda t: nn.init.uniform_(t[9:]),
    "inplace": lambda t: nn.functional.hardsigmoid(t[9:], inplace=True),
}


@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
def test_what_is_too_large_is_copied_only_when_torch_writes_to_it(write, little_room, copied):
    held = {"read": torch.ones(250_000), "tensor": torch.zeros(250_000), "array": np.zeros(250_000, np.float32)}
    with sandbox(held) as kept:
        held["read"][:5].clone().mul_(2)
        write(held["tensor"])
        write(torch.from_numpy(held["array"]))
        assert held["tensor"].any() and held["array"].any()
    assert copied == ["tensor", "array"] and kept.unrestored() == []
    assert not held["tensor"].any() and not held["array"].any()


def test_watching_for_writes_adds_no_last_frame_to_an_error(little_room):
    with sandbox({"data": torch.zeros(1000)}), pytest.raises(RuntimeError) as caught:
        torch.zeros(2) + torch.zeros(3)
    assert str(caught.traceback[-1].path) == __file__


def test_a_trial_shows_which_large_arrays_numpy_writes_to(little_room, copied):
    held = {"written": np.zeros(100_000), "read": np.ones(200_000)}

    def work():
        held["written"][17] += held["read"][0]

    with sandbox(held) as kept:
        kept.copy_what_numpy_writes(work)
        work()
    assert copied == ["written"] and not held["written"].any() and held["read"].flags.writeable


def test_with_no_temporary_folder_the_copy_stays_in_memory(monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", "missing")
    model = nn.Linear(200, 200)
    weight = model.weight.detach().clone()
    with sandbox({"model": model}, on_disk=True):
        model.weight.data.zero_()
    assert_identical(model.weight.detach(), weight)


ODD = {
    "coo": (lambda: torch.eye(3).to_sparse(), lambda t: t.add_(torch.ones(3, 3).to_sparse())),
    "coo values": (lambda: torch.eye(3).to_sparse(), lambda t: t._values().mul_(2)),
    "csr": (lambda: torch.eye(3).to_sparse_csr(), lambda t: t.zero_()),
    "quantised": (
        lambda: torch.quantize_per_tensor(torch.ones(3), 0.1, 0, torch.qint8),
        lambda t: t.copy_(torch.quantize_per_tensor(torch.zeros(3), 0.5, 1, torch.qint8)),
    ),
    "float8": (lambda: torch.ones(3).to(torch.float8_e4m3fn), lambda t: t.zero_()),
    "complex": (lambda: torch.ones(3, dtype=torch.complex128).conj(), lambda t: t.mul_(1j)),
    "resized": (lambda: torch.ones(1), lambda t: t.resize_(5).fill_(2)),
    "grown from empty": (lambda: torch.ones(0), lambda t: t.resize_(5).fill_(2)),
    "expanded NaN": (lambda: torch.full((1,), torch.nan).expand(3), lambda t: t[:1].zero_()),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("registered", [True, False])
@pytest.mark.parametrize(("make", "change"), ODD.values(), ids=ODD)
def test_odd_tensors_come_back(make, change, registered):
    model = nn.Module()
    model.register_buffer("odd", make()) if registered else setattr(model, "odd", make())
    with sandbox({"model": model}) as kept:
        for _ in range(2):
            kept.restore()
            change(model.odd)
            model.register_buffer("new", torch.ones(1))
    assert repr(model.odd) == repr(make()) and not hasattr(model, "new")


def test_a_tensor_that_took_on_a_graph_is_a_leaf_again():
    bank = torch.zeros(3)
    with sandbox({"bank": bank}):
        bank[0] = torch.ones((), requires_grad=True) * 2
    assert bank.grad_fn is None and not bank.requires_grad and not bank.any()


def test_long_containers_and_what_they_hold_come_back():
    def make():
        rows = [{"x": torch.zeros(2), "y": np.zeros(2), "seen": 0} for _ in range(300)]
        return {"rows": rows, "counts": dict.fromkeys(range(150_000), 0), "queue": deque(range(150_000), 150_000)}

    held = make()
    with sandbox(held):
        held["rows"][-1]["x"] += 1
        held["rows"][-2]["y"] += 1
        held["rows"][-3]["seen"] += 1
        held["counts"][7] = 1
        held["queue"].append(-1)
    assert not any(row["x"].any() or row["y"].any() or row["seen"] for row in held["rows"])
    assert held["counts"][7] == 0 and held["queue"] == make()["queue"]


def test_slots_class_attributes_and_defaults_come_back():
    @dataclass(slots=True)
    class Meter:
        total: torch.Tensor
        count: int = 0

    class Base:
        calls, history = 0, deque()

    class Loss(Base):
        def __call__(self, meter, seen=[]):  # noqa: B006
            Base.calls += 1
            type(self).added = True
            self.history.append(1)
            meter.total += 1
            meter.count += 1
            seen.append(1)
            return len(seen)

    loss, meter = Loss(), Meter(torch.zeros(1))
    with sandbox({"loss": loss, "meter": meter}):
        loss(meter)
    assert not (Base.calls or Base.history or hasattr(Loss, "added") or meter.total or meter.count)
    assert loss(meter) == 1


def test_an_iterator_starts_over_in_each_experiment_and_then_goes_on_as_if_unread():
    untouched = iter("abc")
    held = {"numbers": (n for n in range(3)), "counter": itertools.count(), "untouched": untouched}
    with sandbox({"held": held}) as kept:
        for _ in range(2):
            kept.restore()
            assert list(held["numbers"]) == [0, 1, 2] and next(held["counter"]) == 0
    assert list(held["numbers"]) == [0, 1, 2] and next(held["counter"]) == 0 and held["untouched"] is untouched


@pytest.mark.parametrize("register", ["register_hook", "register_post_accumulate_grad_hook"])
def test_a_tensors_hooks_come_back(register):
    layer, calls = nn.Linear(2, 2), ""

    def hook(tensor, letter):
        def note(_):
            nonlocal calls
            calls += letter

        return getattr(tensor, register)(note)

    handle = hook(layer.weight, "a")
    with sandbox({"layer": layer}):
        layer(torch.ones(2)).sum().backward()
        handle.remove()
        hook(layer.weight, "b"), hook(layer.bias, "c")
    hook(layer.bias, "d")
    layer(torch.ones(2)).sum().backward()
    assert sorted(calls) == ["a", "d"]


def test_a_tensors_attributes_and_a_modules_class_come_back():
    layer = nn.Linear(2, 2)
    layer.weight.average, layer.weight.count = torch.zeros(2), 0
    with sandbox({"layer": layer}):
        layer.weight.average += 1
        layer.weight.count, layer.bias.hooked = 1, True
        nn.utils.parametrize.register_parametrization(layer, "weight", nn.Tanh())
    assert (type(layer), vars(layer.bias)) == (nn.Linear, {})
    assert (layer.weight.average.tolist(), layer.weight.count) == ([0, 0], 0)
