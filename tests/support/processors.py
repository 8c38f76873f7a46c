"""The instruction sets that tests compile for, whatever this machine has, and how each is run.

Code runs in this process if it can, and otherwise under QEMU. Where neither has its instructions,
the test is skipped by name, once the code has compiled. No package would help, so it is in CI too.
"""

import pytest

from treadle.targets import parse_target

_HOST, _AVX2 = parse_target("cpu"), parse_target("x86-64-v3")
#: One for each width of vector.
X86_LEVELS = ("x86-64-v2", "x86-64-v3", "x86-64-v4")
LEVELS = X86_LEVELS if _HOST.triple == _AVX2.triple else (*X86_LEVELS, "cpu")


def is_native(target):
    return target.triple == _HOST.triple and target.features <= _HOST.features


def need_native(target):
    if not is_native(target):
        pytest.skip(f"this CPU lacks {_lacking(target, _HOST)}")


def need_emulated(target):
    """QEMU's x86 ends at AVX2."""
    if target.triple == _AVX2.triple and not target.features <= _AVX2.features:
        pytest.skip(f"this CPU cannot run the code, and QEMU lacks {_lacking(target, _AVX2)}")


def native_levels():
    """For a random choice, which must not fall on one that is skipped."""
    return [name for name in LEVELS if is_native(parse_target(name))]


def _lacking(target, other):
    return ", ".join(sorted(target.features - other.features))
