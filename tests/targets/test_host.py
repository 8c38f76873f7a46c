import sys

import llvmlite.binding as llvm
import pytest

from treadle.errors import TargetError
from treadle.targets import host


def test_llvm_agrees_with_the_kernel_on_features():
    found = llvm.get_host_cpu_features()
    known = host.features() & found.keys()
    assert known and all(found[name] for name in known)


def test_another_system_is_refused(monkeypatch):
    monkeypatch.setattr(sys, "platform", "darwin")
    with pytest.raises(TargetError, match=r"needs 64-bit Linux.*darwin"):
        host.default_threads()
