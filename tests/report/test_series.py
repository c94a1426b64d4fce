import math
import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings, strategies as st
from report.folders import falling, make_run

from trainkit.report.charts import Axis, short
from trainkit.report.series import Series, collect
from trainkit.storage.history import read_lines


def test_a_short_series_is_exact():
    series = Series.of([3, None, 1, "inf", "nan", 2], 10)
    assert series.points.tolist() == [[1, 3], [3, 1], [6, 2]]
    assert series.gaps.tolist() == [2, 4, 5]


@settings(max_examples=30)
@given(st.integers(100, 5000), st.integers(1, 900), st.integers(0, 99))
def test_extremes_ends_and_mean_survive_any_chunking(count, chunk, seed):
    values, series = np.random.default_rng(seed).standard_cauchy(count), Series(40)
    for start in range(0, count, max(chunk, count // 50)):
        part = values[start : start + max(chunk, count // 50)]
        series.add(np.arange(len(part)) + start + 1, part)
    steps = series.points[:, 0].astype(int)
    assert len(steps) <= 46
    assert (np.diff(steps) > 0).all()
    assert (series.points[:, 1] == values[steps - 1]).all()
    assert {1, count, values.argmax() + 1, values.argmin() + 1} <= set(steps)
    assert series.trend(1)[0, 1] == pytest.approx(values.mean())


def test_every_lone_spike_of_a_million_steps_survives():
    values, series = np.random.default_rng(0).uniform(1, 2, 1_000_000), Series(3000)
    spikes = np.arange(7, len(values), 9973)
    values[spikes], values[500_001] = 3, math.nan
    for start in range(0, len(values), 10_000):
        series.add(np.arange(start, start + 10_000), values[start : start + 10_000])
    assert set(spikes) <= set(series.points[:, 0])
    assert series.gaps.tolist() == [500_001]
    assert len(series.points) <= 3004


def test_memory_does_not_grow_with_the_log():
    def peak(steps):
        log = make_run(f"run{steps}", falling(steps)) / "metrics.jsonl"
        tracemalloc.start()
        try:
            assert collect(read_lines(log), 100)["loss"].count == steps
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(45_000) < 1.3 * peak(15_000)


def test_damaged_lines_cost_only_themselves(tmp_path):
    log = tmp_path / "metrics.jsonl"
    log.write_bytes(b'{"step": 1, "loss": 2}\n\0\0\xff\n\n7\n{"step": 2, "loss": 1}\n{"step": 3, "lo')
    assert collect(read_lines(log), 10)["loss"].points.tolist() == [[1, 2], [2, 1]]


@given(st.lists(st.floats(), max_size=6), st.booleans())
def test_any_values_get_an_axis_with_distinct_labels(values, from_zero):
    points = Series.of(values, 10).points[:, 1]
    with np.errstate(over="raise", invalid="raise", divide="raise"):
        axis = Axis.around(points, from_zero)
        assert all(0 <= place <= 100 for place in axis.place(points))
        labels = [label for _, label in axis.ticks()]
    assert 2 <= len(set(labels)) == len(labels) <= 7


@pytest.mark.parametrize(
    ("value", "text"),
    [(0, "0"), (0.25, "0.25"), (1e-5, "1e-5"), (1500, "1500"), (2e4, "20k"), (1e6, "1M"), (3e12, "3e12")],
)
def test_short_numbers(value, text):
    assert short(value) == text
