"""The timing loop, on a clock that only the timed call moves."""

import math

import pytest

from treadle.runtime import timing


@pytest.mark.parametrize(
    ("fewest", "seconds", "most", "count"),
    [(3, 0, math.inf, 3), (3, 25, math.inf, 5), (3, 25, 4, 4), (7, 25, 7, 7)],
)
def test_when_sampling_stops(monkeypatch, fewest, seconds, most, count):
    calls = []
    monkeypatch.setattr(timing, "perf_counter", lambda: 2.0 * len(calls))

    def three_calls():
        return timing.seconds_of(lambda: calls.append(None), 3)

    assert timing.sample(three_calls, fewest, seconds, most) == [2] * count
    assert len(calls) == 3 * count


def test_statistics():
    assert timing.Timing.of([1, 1, 1, 5]) == timing.Timing((1, 1, 1, 5), 2, 1, 1, 5, math.sqrt(3))
