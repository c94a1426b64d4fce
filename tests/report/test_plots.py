import io
import subprocess
import sys
import warnings

import pytest
import torch
from report.folders import falling, make_run
from torch import nn

from trainkit import SettingsError, Trainer, plot_history
from trainkit.report.plots import plot_sweep


def curves(figure):
    return [{line.get_label(): line.get_xydata().tolist() for line in axes.lines} for axes in figure.axes]


def test_every_source_gives_the_same_curves():
    model, data = nn.Linear(2, 1), [(torch.ones(4, 2), torch.zeros(4, 1))] * 3
    config = {"epochs": 2, "run_dir": "run", "report": False, "verbose": 0}
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    trainer = Trainer(model, optimizer, data, nn.MSELoss(), val_loader=data, config=config)
    trainer.fit()
    rows = list(trainer.history)
    expected = {name: [[r["step"], r[name]] for r in rows if name in r] for name in ("loss", "val/loss")}
    for source in (trainer, trainer.history, rows, iter(rows), "run", trainer.run_dir / "metrics.jsonl"):
        assert curves(plot_history(source, ["loss", "val/loss"])) == [expected]
    assert [axes.get_title() for axes in plot_history(trainer).axes] == ["loss", "lr", "grad_norm"]


def test_rows_without_steps_are_numbered_and_nan_is_marked():
    rows = [{"loss": torch.tensor(2.0)}, {"loss": float("nan")}, {"loss": 1}]
    assert curves(plot_history(rows, "loss")) == [{"loss": [[1, 2], [3, 1]], "loss is not finite": [[2, 1]]}]


@pytest.mark.parametrize(
    ("history", "metrics", "message"),
    [
        (list(falling(2)), "los", "no metric 'los'; did you mean loss"),
        (list(falling(2)), [], "choose from loss, lr"),
        ([], None, "holds no metrics"),
        ("nowhere", None, "nowhere is not a run folder"),
        ({"loss": [1, 2]}, None, "not dict"),
        (3, None, "not int"),
    ],
)
def test_bad_input_is_named(history, metrics, message):
    with pytest.raises(SettingsError, match=message):
        plot_history(history, metrics)


def test_names_stay_text():
    name = "_$\\frac$ 损失 ж \x1b"
    with warnings.catch_warnings(action="error"):  # a missing glyph is a warning
        figure = plot_history([{name: 1, f"val/{name}": 2}])
        figure.savefig(io.BytesIO())
    legend = [text.get_text() for text in figure.axes[0].get_legend().get_texts()]
    assert [text.split()[0] for text in legend] == ["_$\\frac$", "val/_$\\frac$"]
    assert figure.axes[0].get_title().endswith("ж \\x1b")


def test_the_sweep_has_a_panel_for_each_run():
    runs = [
        {"samples": 1, "batch_size": 1, "verdict": "fits", "losses": [2, 1]},
        {"samples": 8, "batch_size": 4, "verdict": "diverges", "losses": [2, "inf"]},
    ]
    figure = plot_sweep(runs, "accuracy")
    assert [axes.get_title() for axes in figure.axes] == [
        "1 sample: fits",
        "8 samples in batches of 4: diverges",
    ]
    assert curves(figure)[0] == {"accuracy": [[1, 2], [2, 1]]}
    assert all(axes.get_ylim()[0] <= 0 < 2 <= axes.get_ylim()[1] for axes in figure.axes)
    assert figure._repr_png_().startswith(b"\x89PNG")


def test_matplotlib_is_loaded_only_for_a_plot_and_left_as_it_was():
    make_run(rows=falling(5))
    program = """
import sys
from trainkit import plot_history, write_report
write_report("run")
assert "matplotlib" not in sys.modules
import matplotlib
before = dict(dict.items(matplotlib.rcParams))
plot_history("run", "loss").savefig("loss.png")
assert "matplotlib.pyplot" not in sys.modules and dict(dict.items(matplotlib.rcParams)) == before
"""
    subprocess.run([sys.executable, "-c", program], check=True, timeout=120)
