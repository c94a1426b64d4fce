"""A run that changes its model's parameters resumes, or says that it will not and how to go on."""

import pytest
import torch
from helpers import assert_identical, linear
from torch import nn
from torch.nn.utils import parametrize, prune

from trainkit.findings import SettingsError


def fitted(change, prepare=None, **config):
    class Change:
        def on_step(self, run, metrics):
            change(run.model, run.step)

    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 3))
    if prepare:
        prepare(model)
    trainer = linear(model=model, optimizer=torch.optim.Adam(model.parameters()), callbacks=[Change()], config=config)
    trainer.fit()
    return trainer


@pytest.mark.parametrize("cut", [3, 6])
@pytest.mark.parametrize("prepare", [None, lambda model: prune.l1_unstructured(model[0], "weight", 1)])
def test_pruning_that_begins_or_ends_in_the_run_resumes_exactly(cut, prepare):
    def change(model, step):
        if step in (2, 4):
            prune.l1_unstructured(model[0], "weight", 2)
        elif step == 5:
            prune.remove(model[0], "weight")

    first, resumed = (
        fitted(change, prepare, max_steps=cut, run_dir="run"),
        fitted(change, prepare, max_steps=7, resume="run"),
    )
    assert first.findings == resumed.findings == []
    assert_identical(resumed.model.state_dict(), fitted(change, prepare, max_steps=7).model.state_dict())


def test_a_parametrisation_is_told_at_the_next_save_and_the_advice_works():
    def bound(model, step=3):
        if step == 3 and not parametrize.is_parametrized(model[0]):
            parametrize.register_parametrization(model[0], "weight", nn.Tanh())

    [finding] = fitted(bound, max_steps=6, checkpoint={"every": 2}, run_dir="run").findings
    assert (finding.code, finding.severity, finding.step) == ("unsaved-state", "warning", 4)
    with pytest.raises(SettingsError, match=r"added 0\.parametrizations.*before you build the optimizer"):
        fitted(bound, max_steps=8, resume="run")
    resumed = fitted(bound, bound, max_steps=8, resume="run")
    assert resumed.findings == []
    assert_identical(resumed.model.state_dict(), fitted(bound, max_steps=8).model.state_dict())
