import copy
import inspect
import pickle
from dataclasses import FrozenInstanceError, dataclass, field, replace
from functools import partial

import pytest

from treadle.frozen import frozen
from treadle.ir import nodes as ir


def behaviour(decorator, **options):
    @decorator(**options)
    class Base:
        size: int
        note: str = field(default="", kw_only=True, compare=False)

    @decorator(**options)
    class Derived(Base):
        items: tuple = field(default_factory=tuple, repr=False)

        def __post_init__(self):
            seen.append(self.size)

    seen = []
    one = Derived(1, (2,), note="a")
    for change in (partial(setattr, one, "size", 2), partial(delattr, one, "size")):
        with pytest.raises(FrozenInstanceError):
            change()
    with pytest.raises(TypeError, match=r"Derived.__init__\(\) missing"):
        Derived()
    others = one, Derived(1, (2,)), replace(one, size=3), Derived(1), Base(1), copy.copy(one)
    parameters = [
        (x.name, x.kind, x.annotation) for x in inspect.signature(Derived).parameters.values()
    ]
    compared = [(one == x, hash(one) == hash(x), repr(x)) for x in others]
    return compared, parameters, Derived.__match_args__, seen


@pytest.mark.parametrize("options", [{}, {"slots": True}, {"eq": False}])
def test_it_behaves_as_a_frozen_dataclass_does(options):
    assert behaviour(frozen, **options) == behaviour(partial(dataclass, frozen=True), **options)


def test_slots_are_pickled():
    copied = pickle.loads(pickle.dumps(ir.Return(ir.Const(ir.I64, 3), source="here")))
    assert (copied.value.type, copied.value.value, copied.source) == (ir.I64, 3, "here")
