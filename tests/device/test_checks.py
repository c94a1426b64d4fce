"""Preflight, the Babysitter and the toolbox find on the pretend accelerator what they find on the CPU."""

import pytest
import torch
import torch.nn.functional as F
from checks import programs, scoring
from checks.bugs import BUGS
from device.pretend import state
from device.running import DEVICE, on_the_device
from torch import nn

import trainkit


@pytest.mark.slow
@pytest.mark.parametrize("name", ["functional_dropout_stays_on", "wrong_custom_backward", "layers_in_plain_list"])
@on_the_device
def test_a_case_is_named(name, tmp_path):
    """These need the device's random numbers, float64, and a look at what is left on the CPU."""
    outcome = scoring.run(name, True, 0, tmp_path, train=False)
    assert outcome.when_named() and len(outcome.alarms) == 1 and "could not run" not in outcome.text(), outcome.text()


@on_the_device
def test_weights_that_stay_on_the_cpu_are_named_for_what_they_are():
    def plain_tensor(_):
        model = programs.Net(lambda m, x: m.head(x @ m.mix), mix=torch.randn(8, 8), head=programs.mlp())
        return programs.program(model)

    def in_a_closure(_):
        head = nn.Linear(4, 4)
        return programs.program(step_fn=lambda model, batch: F.cross_entropy(head(model(batch[0])), batch[1]))

    names = ("layers_in_a_plain_dict", "tensor_that_is_no_parameter", "head_built_in_forward")
    expected = {BUGS[name].build: BUGS[name].code for name in names}
    for build, code in (expected | {plain_tensor: "tensor-not-a-parameter", in_a_closure: "exception"}).items():
        report = programs.checked(build(True), "verify_step")
        assert [(found.code, found.severity) for found in report.findings] == [(code, "error")], str(report)


@on_the_device
def test_every_tool_runs_there():
    x, y = programs.blobs()
    trainer = programs.trainer(programs.program(data=(x, y)), checks={"budget": 1})
    model, loader = trainer.model, programs.loader((x, y))
    F.cross_entropy(model(x.to(DEVICE)), y.to(DEVICE)).backward()
    results = [
        trainkit.summary(model, x),
        trainkit.check_gradients(model),
        trainkit.check_dead_neurons(model, x),
        trainkit.verify_step(model, trainer.optimizer, F.cross_entropy, x, y),
        trainkit.overfit(trainer),
        trainkit.check_flow(trainer),
        trainkit.validate_data([(x.to(DEVICE), y.to(DEVICE))]),
        trainkit.validate_model(model),
        trainkit.profile_training(trainer, 2),
        trainkit.profile_memory(model, loader),
        trainkit.visualize_model(model, sample_input=x),
        trainkit.inspect_batch((x.to(DEVICE), y.to(DEVICE))),
        trainkit.inspect_tensor(x.to(DEVICE)),
    ]
    assert not [result for result in results if getattr(result, "findings", ()) or "could not run" in str(result)]
    bad = trainkit.verify_step(model, trainer.optimizer, F.cross_entropy, x, y + 1)
    assert [found.code for found in bad.findings] == ["label-out-of-range"] and not state.asserted
