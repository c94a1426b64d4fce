import io
import pdb
import sys

import pytest
import torch
from tools.models import deep
from torch import nn

from trainkit import SettingsError, shape


def halve(tensor):
    half = tensor[:, ::2]
    return half  # noqa: RET504


class Net(nn.Module):
    def __init__(self, width=3, pause=lambda: None):
        super().__init__()
        self.wide, self.head, self.pause = nn.Linear(4, 6), nn.Linear(width, 2), pause

    def forward(self, x):
        h = self.wide(x)
        self.pause()
        h = halve(h)
        scores = self.head(h)
        return {"scores": scores}


X = torch.zeros(5, 4)
FIRST = Net.forward.__code__.co_firstlineno
EXPECTED = [
    (0, {"x": (5, 4)}),
    (1, {"h": (5, 6)}),
    (3, {"h": (5, 3)}),
    (4, {"scores": (5, 2)}),
    (5, {"return['scores']": (5, 2)}),
]


def seen(trace):
    return [(line.number - FIRST, line.shapes) for line in trace.lines]


def traced(model):
    with shape() as trace:
        model(X)
    return trace


def test_each_line_shows_what_it_assigned(capsys):
    assert seen(traced(Net())) == EXPECTED
    assert capsys.readouterr().out.splitlines()[2].split()[1:] == ["h", "=", "halve(h)", "h", "[5,", "3]"]


def test_a_failing_line_shows_every_tensor_and_the_exception_passes(capsys):
    before = sys.gettrace()
    with pytest.raises(RuntimeError, match="cannot be multiplied"), shape(debug=True) as trace:
        Net(width=7)(X)
    *_, mine, layer = trace.lines
    assert (mine.source, mine.shapes, mine.error) == ("scores = self.head(h)", {"x": (5, 4), "h": (5, 3)}, "")
    assert layer.source == "Linear(in_features=7, out_features=2)"
    assert "5x3 and 7x2" in capsys.readouterr().out.splitlines()[-1]
    assert sys.gettrace() is before


def test_a_string_follows_one_variable(capsys):
    with shape("h") as trace:
        Net()(X)
    assert seen(trace) == [(0, {}), (1, {"h": (5, 6)}), (3, {"h": (5, 3)})]
    with shape("typo"):
        Net()(X)
    assert capsys.readouterr().out.endswith("no forward ran with a tensor named 'typo'.\n")


def test_false_does_nothing(capsys):
    before = sys.gettrace()
    with shape(debug=False):
        assert sys.gettrace() is before
        Net()(X)
    assert capsys.readouterr().out == ""
    with pytest.raises(SettingsError, match="True, False or a variable's name"):
        shape(Net())


def test_repeated_layers_and_repeated_passes_print_once(capsys):
    model = deep()
    with shape():
        for _ in range(2):
            model(X)
    printed = capsys.readouterr().out.splitlines()
    assert len(printed) == 3 and printed[1].endswith("input [5, 4]  return [5, 4]  (250 calls)")


def test_a_compiled_model_is_seen_line_by_line():
    model = torch.compile(Net(), backend="eager")
    model(X)
    assert seen(traced(model)) == EXPECTED


def test_another_tracer_gets_the_same_events_as_without_it():
    def events(debug):
        log, model, before = [], Net(), sys.gettrace()

        def run():
            with shape(debug) as trace:
                model(X)
            return trace

        def tracer(frame, event, arg):
            if frame.f_code.co_filename != __file__:
                return None
            log.append((event, frame.f_lineno))
            return tracer

        sys.settrace(tracer)
        try:
            trace = run()
            assert sys.gettrace() is tracer
        finally:
            sys.settrace(before)
        return log, seen(trace)

    assert events(True) == (events(False)[0], EXPECTED)


def debugger(*commands):
    script = io.StringIO("".join(f"{command}\n" for command in commands))
    session = pdb.Pdb(stdin=script, stdout=io.StringIO(), nosigint=True, readrc=False)
    session.use_rawinput = False
    return session


@pytest.fixture
def tracer_kept():
    before = sys.gettrace()
    yield
    sys.settrace(before)


def test_pdb_stops_steps_and_continues_inside_the_block(tracer_kept):
    inside = halve.__code__.co_firstlineno + 2
    commands = [f"tbreak {__file__}:{inside}", "c", "p half.shape", "n", "n", "n", "p scores.shape", "c"]
    session = debugger(*commands)
    trace = session.runcall(traced, Net())
    assert "torch.Size([5, 3])" in session.stdout.getvalue()
    assert "torch.Size([5, 2])" in session.stdout.getvalue()
    assert seen(trace) == EXPECTED  # although `continue` turns tracing off


def test_a_breakpoint_inside_the_block_works_and_the_shapes_go_on(tracer_kept):
    session = debugger("n", "p h.shape", "c")
    assert seen(traced(Net(pause=session.set_trace))) == EXPECTED
    assert "torch.Size([5, 3])" in session.stdout.getvalue()
    assert sys.gettrace() is None  # as `continue` left it


def test_quitting_pdb_shows_the_lines_so_far(tracer_kept, capsys):
    debugger(f"tbreak {__file__}:{FIRST + 4}", "c", "q").runcall(traced, Net())
    assert "h [5, 3]" in capsys.readouterr().out and sys.gettrace() is None


def test_coverage_records_the_same_lines():
    coverage = pytest.importorskip("coverage")

    def covered(debug):
        model, measure = Net(), coverage.Coverage(data_file=None, config_file=False, include=[__file__])

        def run():
            with shape(debug) as trace:
                model(X)
            halve(X)
            return trace

        with measure.collect():
            trace = run()
        return sorted(measure.get_data().lines(__file__)), seen(trace)

    assert covered(True) == (covered(False)[0], EXPECTED)
    assert FIRST + 4 in covered(True)[0]
