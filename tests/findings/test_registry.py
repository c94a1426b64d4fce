import graphlib
import logging
from pathlib import Path

import pytest
from helpers import linear
from processes import Process, run

from trainkit import DebugTrainer, SettingsError
from trainkit.findings.registry import STAGES, explain, load, rules
from trainkit.run import main


def test_every_code_is_explained_and_its_symptoms_exist():
    for name, code in load().items():
        assert code.means and code.measured and code.fix and code.limits, name
        assert set(code.symptoms) <= set(load()), name
        assert code.fix[:15] in " ".join(explain(name).split())


def test_no_code_can_explain_itself_however_indirectly():
    assert list(graphlib.TopologicalSorter({name: code.symptoms for name, code in load().items()}).static_order())


def test_every_stage_has_a_check_that_claims_some_of_the_budget():
    assert all(sum(rule.cost for rule in rules(stage)) for stage in STAGES)


def test_explain_prints_the_entry_and_trains_nothing():
    process = run("explain=graph-cut", "recipe=shapes")
    assert process.code == 0 and process.output.startswith("graph-cut\n") and "Can be wrong" in process.output
    assert not Path("runs").exists()


def test_explain_names_the_nearest_code(capsys):
    assert main(["explain=graph_cutt"]) == 2
    assert "did you mean graph-cut?" in capsys.readouterr().err
    with pytest.raises(SettingsError, match="only for the command line"):
        linear(config={"explain": "graph-cut"}).fit()


def test_an_unknown_code_to_ignore_gets_a_line_in_the_log_and_no_finding(caplog):
    trainer = linear(config={"checks": {"ignore": ["unscaled-inputs", "loss-spike", "all-frozen"]}})
    trainer.fit()
    (line,) = [record.getMessage() for record in caplog.records if record.levelno >= logging.WARNING]
    assert "'unscaled-inputs'" in line and "did you mean unscaled-input?" in line
    assert trainer.findings == []


NEW_CHECK = """
from trainkit.findings import Code, check

NO_BIAS = Code("no-bias", severity="info", stage="model", means="m", measured="m", fix="Add one.", limits="l")

@check("model")
def check_bias(lab):
    if lab.model.bias is None:
        yield NO_BIAS.finding("The layer has no bias.")
"""


def with_one_more_file():
    import torch

    import trainkit.checks

    Path("more").mkdir()
    Path("more/bias.py").write_text(NEW_CHECK)
    trainkit.checks.__path__.append(str(Path("more").absolute()))
    report = linear(model=torch.nn.Linear(4, 3, bias=False), kind=DebugTrainer).preflight()
    return [(finding.code, finding.stage) for finding in report.findings], explain("no-bias")


def test_a_check_is_one_new_file():
    found, entry = Process(with_one_more_file).wait().result
    assert ("no-bias", "model") in found and "Add one." in entry
