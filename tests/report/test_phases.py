"""The report of a run with phases, named validation loaders and averaged weights."""

import re

from report.folders import make_run

from trainkit import write_report
from trainkit.report.series import panels


def test_each_phases_loss_has_a_chart_and_a_figure():
    names = ["d/loss", "d/lr", "g/loss", "g/lr", "val/d/loss", "val/g/loss", "val/ema/d/loss", "val/ema/g/loss"]
    page = write_report(make_run(rows=[{"step": n} | dict.fromkeys(names, 1 / n) for n in (1, 2)])).read_text()
    assert re.findall('aria-label="(.*?)"', page) == ["d/loss", "g/loss", "d/lr", "g/lr"]
    assert re.findall("<dt>([^<]*loss)</dt>", page) == [name for name in names if name.endswith("loss")]


def test_named_loaders_share_a_chart():
    losses, scores = ["loss", "val/near/loss", "val/ema/near/loss"], ["val/near/f1/0", "val/ema/near/f1/0"]
    assert panels([*losses, *scores]) == {"loss": losses, "f1/0": scores}
