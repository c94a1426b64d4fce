import pytest
import torch
from checks.bugs import BUGS
from checks.programs import alarms, preflight
from checks.zoo import ZOO

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("name", BUGS)
def test_a_bug_gets_one_finding_with_its_cause_and_place(name):
    bug = BUGS[name]
    torch.manual_seed(0)
    report = preflight(bug.build(True))
    expected = [] if bug.severity == "info" else [(bug.code, bug.severity)]
    assert [(finding.code, finding.severity) for finding in alarms(report)] == expected, str(report)
    finding = next(finding for finding in report.findings if finding.code == bug.code)
    assert bug.says in finding.message and finding.help
    assert bug.where is None or any(bug.where in place for place in finding.where), finding.where


@pytest.mark.parametrize("name", BUGS)
def test_its_correct_twin_gets_none(name):
    torch.manual_seed(0)
    report = preflight(BUGS[name].build(False))
    assert not alarms(report), str(report)


@pytest.mark.parametrize("name", ZOO)
def test_an_unusual_but_correct_program_gets_none(name):
    torch.manual_seed(0)
    report = preflight(ZOO[name]())
    assert not alarms(report), str(report)


@pytest.mark.parametrize("name", ZOO)
def test_with_no_time_the_step_is_still_verified_and_nothing_is_blamed(name):
    torch.manual_seed(0)
    report = preflight(ZOO[name](), checks={"budget": 1e-9})
    stages = {stage.name: stage for stage in report.stages}
    assert not alarms(report), str(report)
    assert stages["verify_step"].status == "passed"
    assert stages["overfit sweep"].status in ("inconclusive", "skipped")
