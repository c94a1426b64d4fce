"""Buffers that appear, vanish, grow, hold -inf or are not plain tensors: saved, loaded, exported and backed up."""

import json
from pathlib import Path

import pytest
import torch
from helpers import assert_identical, linear, steps_saved
from safetensors.torch import load_file
from torch import nn
from torch.ao import quantization

from trainkit import DebugTrainer, SettingsError, TrainingFailure
from trainkit.failure.buffers import BufferBackup
from trainkit.storage import weights

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning")


def fitted(trainer):
    trainer.fit()
    return trainer


def plain(tensor):
    """All that there is to a tensor, in values that compare with ==."""
    if not isinstance(tensor, torch.Tensor):
        return tensor
    dense = tensor.dequantize() if tensor.is_quantized else tensor.to_dense()
    return tensor.layout, tensor.dtype, tensor.shape, dense.tolist()


def buffers(model):
    return {name: plain(buffer) for name, buffer in model.named_buffers()}


def grid(step):
    return (torch.arange(16.0).view(4, 4) - step).relu()


KINDS = {
    "coo": lambda step: grid(step).to_sparse(),
    "uncoalesced": lambda step: torch.sparse_coo_tensor([[0] * (step + 2)], [1.0] * (step + 2), [2]),
    "csr": lambda step: grid(step).to_sparse_csr(),
    "bsc": lambda step: grid(step).to_sparse_bsc((2, 2)),
    "quantised": lambda step: torch.quantize_per_tensor(grid(step), 0.1 * (step + 1), step, torch.qint8),
    "by_channel": lambda step: torch.quantize_per_channel(grid(step), grid(0)[1], torch.arange(4), 0, torch.quint8),
    "float8": lambda step: grid(step).to(torch.float8_e4m3fn),
    "rare_float8": lambda step: grid(step).to(torch.float8_e5m2fnuz),
    "uint16": lambda step: grid(step).to(torch.uint16),
    "complex128": lambda step: (grid(step) * 1j).to(torch.complex128).conj(),
    "expanded": lambda step: torch.tensor([float(step)]).expand(3),
    "mask": lambda step: torch.zeros(4, 4).masked_fill(grid(step) == 0, -torch.inf) if step else torch.zeros(4, 4),
    "growing": lambda step: torch.ones(step),
    "appearing": lambda step: grid(step) if step > 1 else None,
    "vanishing": lambda step: grid(step) if step < 2 else None,
}


class Odd(nn.Linear):
    """Has a buffer of each kind, which it makes anew in each step."""

    def __init__(self, persistent=True):
        super().__init__(4, 3)
        self.register_buffer("calls", torch.tensor(0))
        self.register_buffer("deleted", torch.ones(2), persistent)
        for name, make in KINDS.items():
            self.register_buffer(name, make(0), persistent)

    def forward(self, x):
        self.calls += 1
        for name, make in KINDS.items():
            setattr(self, name, make(int(self.calls)))
        if self.calls == 2:
            del self.deleted
            self.register_buffer("later", torch.full((2,), -torch.inf))
        return super().forward(x)


@pytest.mark.parametrize("persistent", [True, False])
@pytest.mark.parametrize("stop", [1, 3])
def test_they_come_back_as_they_were(persistent, stop):
    stopped = fitted(linear(model=Odd(persistent), config={"max_steps": stop, "run_dir": "run"}))
    resumed = fitted(linear(model=Odd(persistent), config={"max_steps": stop, "resume": "run"}))
    assert buffers(resumed.model) == buffers(stopped.model)
    assert resumed.model.state_dict().keys() == stopped.model.state_dict().keys()
    assert stopped.findings == resumed.findings == []


def test_a_model_that_has_run_on_goes_back():
    early = buffers(fitted(linear(model=Odd(), config={"max_steps": 1, "run_dir": "run"})).model)
    trainer = linear(model=Odd(), config={"max_steps": 1, "resume": "run"})
    trainer.model(torch.ones(1, 4)), trainer.model(torch.ones(1, 4))
    assert buffers(fitted(trainer).model) == early


def test_they_are_exported_as_they_are():
    state = fitted(linear(model=Odd(), config={"max_steps": 3, "run_dir": "run"})).model.state_dict()
    exported = weights.read(Path("run/model.safetensors"))
    assert {name: plain(value) for name, value in exported.items()} == {name: plain(v) for name, v in state.items()}
    stored = load_file("run/model.safetensors")
    assert stored["float8"].dtype == torch.float8_e4m3fn
    assert_identical(stored["coo.values"], state["coo"].values())


@pytest.mark.parametrize("steps", [0, 1, 2])
def test_the_backup_undoes_a_step(steps):
    model = Odd()
    backup = BufferBackup(model)
    for _ in range(steps + 1):
        before = buffers(model)
        backup.save()
        model(torch.ones(1, 4))
    backup.restore()
    assert buffers(model) == before


@pytest.mark.parametrize(
    ("kind", "write"),
    [
        ("coo", lambda buffer: buffer.mul_(2)),
        ("csr", lambda buffer: buffer.values().mul_(2)),
        ("float8", lambda buffer: buffer.zero_()),
        ("float8", lambda buffer: buffer.resize_(1)),
        ("quantised", lambda buffer: buffer.fill_(1)),
    ],
)
def test_the_backup_undoes_a_write_in_place(kind, write):
    model = Odd()
    backup, before = BufferBackup(model), buffers(model)
    backup.save()
    write(getattr(model, kind))
    backup.restore()
    assert buffers(model) == before


class Cached(nn.Linear):
    """Keeps its cache's length in a plain attribute, as rotary embeddings do."""

    def __init__(self):
        super().__init__(4, 3)
        self.length = None

    def forward(self, x):
        if self.length is None or len(x) > self.length:
            self.register_buffer("table", torch.rand(len(x), 1), persistent=False)
            self.length = len(x)
        return super().forward(x * self.table[: len(x)])


def test_a_cache_comes_back_with_its_length():
    def build(**config):
        torch.manual_seed(0)
        return fitted(linear(model=Cached(), config=config))

    build(max_steps=2, run_dir="run")
    assert build(max_steps=5, resume="run").history["loss"] == build(max_steps=5).history["loss"]


def test_a_skipped_step_takes_back_a_cache_with_its_length():
    x = torch.ones(24, 4)
    x[0] = torch.nan
    trainer = fitted(linear(x, model=Cached(), config={"max_steps": 3, "on_failure": "skip"}))
    assert [finding.code for finding in trainer.findings] == ["skipped-step"]


def with_buffer(value, **options):
    model = nn.Linear(4, 3)
    model.register_buffer("queue", value, **options)
    return model


def test_a_buffer_that_a_setting_changed_is_not_overwritten():
    fitted(linear(model=with_buffer(torch.zeros(2)), config={"max_steps": 2, "run_dir": "run"}))
    with pytest.raises(SettingsError, match=r"queue had shape \[2\], and now has \[5\]"):
        linear(model=with_buffer(torch.zeros(5)), config={"resume": "run"}).fit()

    fitted(linear(model=with_buffer(torch.zeros(2), persistent=False), config={"max_steps": 2, "run_dir": "other"}))
    resumed = fitted(linear(model=with_buffer(torch.ones(5), persistent=False), config={"resume": "other"}))
    assert resumed.model.queue.tolist() == [1] * 5


@pytest.mark.parametrize(
    ("name", "value"), [("running_mean", torch.nan), ("running_var", torch.inf), ("mine", torch.nan)]
)
def test_statistics_that_turn_non_finite_are_still_a_failure(name, value):
    class Poison:
        def on_step(self, run, metrics):
            if run.step == 3:
                getattr(run.model[1], name)[0] = value

    model = nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3))
    model[1].register_buffer("mine", torch.zeros(1))
    with pytest.raises(TrainingFailure, match=name):
        linear(model=model, callbacks=[Poison()], config={"run_dir": "run", "checkpoint": {"every": 1}}).fit()
    assert steps_saved("run") == [1, 2]


class Extra(nn.Linear):
    def __init__(self):
        super().__init__(4, 3)
        self.seen = {"sums": torch.zeros(0), "names": set()}

    def forward(self, x):
        self.seen = {"sums": torch.cat([self.seen["sums"], x.sum()[None]]), "names": {len(self.seen["sums"])}}
        return super().forward(x)

    def get_extra_state(self):
        return self.seen

    def set_extra_state(self, state):
        self.seen = state


def test_extra_state_is_saved_and_exported():
    stopped = fitted(linear(model=Extra(), config={"max_steps": 3, "run_dir": "run"})).model.seen
    resumed = fitted(linear(model=Extra(), config={"max_steps": 3, "resume": "run"})).model.seen
    for seen in (resumed, weights.read(Path("run/model.safetensors"))["_extra_state"]):
        assert (seen["sums"].tolist(), seen["names"]) == (stopped["sums"].tolist(), {2})


def quantisation_aware(**arguments):
    torch.manual_seed(0)
    model = nn.Sequential(quantization.QuantStub(), nn.Linear(4, 8), nn.Linear(8, 3), quantization.DeQuantStub())
    model.qconfig = quantization.get_default_qat_qconfig("x86")
    return linear(model=quantization.prepare_qat(model), **arguments)


def test_quantisation_aware_training_resumes_exactly():
    fitted(quantisation_aware(config={"max_steps": 3, "run_dir": "run"}))
    resumed = fitted(quantisation_aware(config={"max_steps": 6, "resume": "run"}))
    assert_identical(resumed.model.state_dict(), fitted(quantisation_aware(config={"max_steps": 6})).model.state_dict())


def test_a_frozen_quantised_layer_resumes():
    def build(seed, **config):
        torch.manual_seed(seed)
        model = nn.Sequential(quantization.quantize_dynamic(nn.Sequential(nn.Linear(4, 4))), nn.Linear(4, 3))
        return fitted(linear(model=model, config=config))

    build(0, max_steps=2, run_dir="run")
    assert build(1, max_steps=4, resume="run").history["loss"] == build(0, max_steps=4).history["loss"]


@pytest.mark.slow
def test_preflight_takes_them_for_exact():
    report = quantisation_aware(kind=DebugTrainer).preflight()
    assert "inexact-resume" not in [finding.code for finding in report.findings]


def test_a_failed_step_is_saved_with_them_as_they_were():
    x = torch.ones(24, 4)
    x[9] = torch.nan
    before = buffers(fitted(linear(x, model=Odd(), config={"max_steps": 2})).model)
    with pytest.raises(TrainingFailure):
        linear(x, model=Odd(), config={"run_dir": "run"}).fit()
    assert json.loads(Path("run/failures/step-3/failure.json").read_text())["has_state"]
    resumed = fitted(linear(x, model=Odd(), config={"resume": "run/failures/step-3", "max_steps": 2}))
    assert buffers(resumed.model) == before
