"""Names for derived sizes, and the budget of a proof."""

import functools

from treadle.ir import index, proofs, sizes
from treadle.ir.index import Symbol


def strided(size, minimum=index.minimum, maximum=index.maximum):
    """Reads its operand twice, so that the expression would double with each step."""
    return maximum(size - minimum(size // 3, 40), 0) + 25


def chain(size, depth):
    return functools.reduce(lambda each, _: sizes.bounded(strided(each)), range(depth), size)


def test_a_size_stays_small_and_right_at_any_depth():
    n = Symbol("n")
    size = chain(n, 1200)
    assert index.cost_of(size) <= sizes.MOST_COST
    assert sizes.roots_of(size) == {n}
    for start in (0, 17, 10**12):
        expected = functools.reduce(lambda each, _: strided(each, min, max), range(1200), start)
        assert index.evaluate(size, sizes.Values({n: start})) == expected


def test_equal_sizes_get_one_name():
    n = Symbol("n")
    assert chain(n, 50) == chain(n, 50) != chain(n, 49)
    assert chain(n, 50) != chain(Symbol("n"), 50)


def test_a_name_keeps_the_range_and_the_factors():
    n, m = Symbol("n"), Symbol("m")
    size = sizes.bounded(index.minimum((n // 3 + m // 5) * 16, 800))
    assert sizes.names_in(size)
    assert size % 16 == 0
    assert index.range_of(size) == (0, 800)
    assert index.at_most(size, (n + m) * 16)


def test_a_short_formula_is_shown_over_the_model_s_own_names():
    size = sizes.bounded(index.minimum(Symbol("n") // 3, Symbol("m") // 5))
    assert isinstance(size, sizes.Named)
    assert eval(sizes.spelled(size), {"n": 20, "m": 50}) == 6


def test_a_proof_ends_within_its_budget(monkeypatch):
    """The claim is true, but a proof would have to try each side of 40 minima."""
    pairs = [(Symbol("a"), Symbol("b")) for _ in range(40)]
    claim = index.total(index.minimum(a, b) + index.maximum(a, b) - a - b for a, b in pairs)
    steps, holds = [], proofs._Proof.holds
    monkeypatch.setattr(proofs._Proof, "holds", lambda *given: steps.append(1) or holds(*given))
    assert not index.is_nonnegative(claim)
    assert 0 < len(steps) <= proofs.STEPS
