import random
import re
from pathlib import Path

import numpy as np
import pytest
import torch
from report.folders import add_failure, error, falling, large_stages, make_run, stage

from trainkit import SettingsError, write_report
from trainkit.data.source import Batch
from trainkit.report.bars import gradient_bars
from trainkit.report.samples import save_samples


def section(run, name):
    return re.search(f'<section id="{name}">.*?</section>', write_report(run).read_text(), re.DOTALL)[0]


def named(markup):
    """The bars that show before anything is unfolded."""
    return re.findall(r"<b>([^<]*)</b><i", markup.partition("<details")[0])


@pytest.fixture
def run():
    failure = error(51, evidence={"replay": "python -m trainkit.run replay=run"})
    run = make_run(rows=falling(50), findings=[failure], stages=large_stages(3, 3), config={"max_steps": 77})
    for folder in (run, add_failure(run, failure, traceback="Traceback: boom")):
        save_samples(folder, [Batch(0, 0, [0, 1], torch.ones(2, 3, 8, 8))], None)
    return run


def test_the_page_needs_nothing_else_and_depends_on_the_folder_alone(run):
    def generators():
        return random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()

    before, files = generators(), set(run.iterdir())
    page = write_report("run").read_text()
    assert generators() == before
    assert set(run.iterdir()) - files == {run / "report.html"}
    assert all(link.startswith(("#", "data:image/")) for link in re.findall('(?:src|href)="([^"]*)', page))
    assert not re.search(r"<script|<link|url\(|@import", page)
    Path("elsewhere").mkdir()
    assert write_report(run.rename("elsewhere/run")).read_text() == page


def test_any_file_may_be_cut_short_or_missing(run):
    files = [path for path in run.rglob("*") if path.is_file()]
    assert len(files) == 7
    for path in files:
        whole = path.read_bytes()
        for kept in (len(whole) // 2, len(whole) // 3, 0):
            path.write_bytes(whole[:kept])
            page = write_report(run).read_text()
            assert path.suffix != ".json" or f"left out: {path.relative_to(run)}." in page
        path.unlink()
        assert ("Training failed at step 51" in write_report(run).read_text()) == (path.stem != "findings")
        path.write_bytes(whole)


def test_a_folder_that_is_not_a_run_is_refused(run):
    Path("project").mkdir()
    Path("project/config.yaml").write_text("lr: 1\n")
    for path, message in {
        "nowhere": "does not exist",
        "project": "not a run folder",
        "project/config.yaml": "is not a folder",
        next(run.glob("failures/*")): "name the run's own folder, run",
    }.items():
        with pytest.raises(SettingsError, match=message):
            write_report(path)
    assert not list(Path().rglob("report.html"))


def test_a_large_run_is_small_and_names_what_is_wrong():
    dead = error(None, "dead-units", "dead neurons", "warning", where=["block.321"])
    run = make_run(rows=falling(20_000), findings=[dead], stages=large_stages(500, 1000))
    assert write_report(run).stat().st_size < 400_000
    assert named(section(run, "gradients")) == ["block.321"]
    assert named(section(run, "dead"))[0] == "block.321"
    assert named(section(run, "classes")) == [f"block {n}" for n in (0, 1, 2, 3, 996, 997, 998, 999)]


def test_a_spike_is_drawn_at_its_step_with_its_alert_and_the_checkpoints():
    rows = ({**row, "loss": 9.0 if row["step"] == 7501 else row["loss"]} for row in falling(10_000))
    run = make_run(rows=rows, findings=[error(7501, "loss-spike", "babysitter", "warning")])
    for name in (
        "step-00009000",
        "step-00002000.1",
        "step-00005000.1",
    ):  # the first is left behind
        (run / "checkpoints" / name).mkdir(parents=True)
    history = section(run, "history")
    drawn = re.search('class="spread" d="([^"]*)', history)[1]
    assert min((int(y), int(x)) for x, y in re.findall(r"(\d+) (\d+)", drawn))[1] == 3000  # of 4000
    marks = re.findall(r'class="(checkpoint|alert warning)" style="left:(\d+)%', history)
    assert marks == [("checkpoint", "20"), ("checkpoint", "50"), ("alert warning", "75")]


def test_a_repeated_warning_does_not_bury_the_error():
    skips = [error(step, "skipped-step", severity="warning") for step in range(1, 3000)]
    run = make_run(rows=falling(3000), findings=[*skips, error(3001)])
    findings = section(run, "findings")
    assert re.findall("<code>(.*?)</code>", findings) == ["non-finite-loss", *["skipped-step"] * 3]
    assert "2,996 more in findings.jsonl" in findings


def test_the_scans_class_counts_are_preferred():
    stages = [stage("batch inspection", class_counts={"a": 1}), stage("data scan", class_counts={"b": 9})]
    assert named(section(make_run(stages=stages), "classes")) == ["b"]
    assert named(section(make_run("other", stages=stages[:1]), "classes")) == ["a"]


def test_gradients_are_flagged_only_where_preflight_found_a_fault():
    parameters = [
        {"name": name, "norm": norm, "status": status}
        for name, norm, status in [
            ("cut.weight", 0.0, "none"),
            ("conv.weight", 3.0, "ok"),
            ("conv.bias", 1e-12, "vanishing"),
            ("backbone.weight", 0.0, "frozen"),
            ("head.weight", 1.0, "ok"),
            ("head.bias", "nan", "non-finite"),
        ]
    ]
    assert [bar.name for bar in gradient_bars(parameters, True).named if bar.flagged] == ["cut", "head"]
    assert not any(bar.flagged for bar in gradient_bars(parameters, False).named)


def test_numbers_that_are_not_finite_and_text_that_is_not_printable():
    rows = [{"step": 1, "loss": None, "odd": 1e308}, {"step": 2, "loss": None, "odd": -1e308}]
    runs = [{"samples": 1, "batch_size": 1, "verdict": "diverges", "losses": n} for n in ([], ["nan"], [0, 0])]
    finding = error(2, message="bad\udc80name\x1b[31m\u202e")
    run = make_run(rows=rows, findings=[finding], stages=[stage("overfit sweep", runs=runs)])
    page = write_report(run).read_text()
    assert "not finite at 2 steps" in page
    assert r"bad\udc80name\x1b[31m\u202e" in page
    assert not re.search(r'(style| d)="[^"]*(nan|inf)', page)


def test_changed_settings_come_first(run):
    shown = section(run, "settings").partition("<details")[0]
    assert re.findall("<dt>(.*?)</dt><dd>(.*?)</dd>", shown) == [("max_steps", "77")]


def test_a_stuck_sweep_looks_flat():
    runs = [{"samples": 4, "batch_size": 4, "verdict": "stuck", "losses": [1.098, 1.096, 1.095]}]
    path = re.search('<path d="([^"]*)', section(make_run(stages=[stage("overfit sweep", runs=runs)]), "overfit"))
    assert np.ptp([int(y) for y in re.findall(r" (\d+)", path[1])]) < 10  # of 1000
