"""The search, on a bench whose times are made up, so that no test depends on a clock."""

import pytest

from treadle.artifact.records import Conditions, Records
from treadle.kernels.choices import Tuning
from treadle.tuning.race import WHOLE, Times
from treadle.tuning.search import Budget, Search

SECONDS = {"large": 10, "other": 8, "small": 0.5, "tiny": 0.01}


class Bench:
    def __init__(self, crashes=(), together=1):
        self.crashes, self.together = crashes, together
        self.default_tuning = self.enter({})

    def enter(self, picks):
        tuning, self.ratios, self.picks = Tuning(picks), {}, picks
        for name in SECONDS:
            choices = tuning.choices_for(name)
            self.ratios[name] = choices.pick("a", 1, (2, 0.8)) * choices.pick("b", 1, (0.5, 0.99))
        return tuning

    def race(self, seconds):
        if any(each in self.crashes for each in self.picks.items()):
            return "it crashed"
        total = sum(SECONDS.values())
        whole = sum(SECONDS[name] * self.ratios[name] for name in SECONDS) / total
        return Times({**SECONDS, WHOLE: total}, {**self.ratios, WHOLE: whole * self.together})


def search(bench, records=None, trials=100):
    records = records or Records(Conditions("cpu", 64, "f32", "default", 1))
    return Search(bench, records, lambda: None).run(Budget(trials), lambda *_: None), records


def test_it_combines_the_choices_that_win():
    outcome, records = search(Bench())
    best = {"a": "0.8", "b": "0.5"}
    assert outcome.picks == records.picks == dict.fromkeys(("large", "other", "small"), best)
    assert outcome.speedup == pytest.approx(2.5, rel=0.01)


def test_the_costly_kernels_come_first():
    _, records = search(Bench(), trials=3)
    assert [len(records.kernels[name].trials) for name in ("large", "small")] == [3, 0]


def test_a_crash_is_blamed_on_the_one_candidate_that_caused_it():
    outcome, records = search(Bench(crashes=[("other", {"a": "2"})]))
    faults = [(name, t.picks) for name, h in records.kernels.items() for t in h.trials if t.fault]
    assert (outcome.faults, faults) == (1, [("other", {"a": "2"})])
    assert outcome.picks == search(Bench())[0].picks


def test_winners_that_lose_together_are_not_used():
    outcome, records = search(Bench(together=3))
    assert (outcome.picks, records.picks, outcome.speedup) == ({}, {}, 1)


def test_it_resumes_without_repeating_a_trial(tmp_path):
    _, records = search(Bench(), trials=2)
    records.save(tmp_path / "records.json")
    _, resumed = search(Bench(), Records.open(tmp_path / "records.json"))
    assert resumed == search(Bench())[1]
