import re
from dataclasses import replace

import pytest

from treadle.errors import TargetError
from treadle.targets import host, list_targets, parse_target


def test_cpu_and_llvm_are_the_host():
    target = parse_target("cpu")
    assert parse_target("llvm") == target == list_targets()[0]
    assert parse_target("llvm -mcpu=native").features == target.features == host.features()


@pytest.mark.parametrize(
    ("text", "vector_bytes", "registers", "has_fma"),
    [
        ("x86-64-v2", 16, 16, False),
        ("x86-64-v3", 32, 16, True),
        ("x86-64-v4", 64, 32, True),
        ("aarch64", 16, 32, True),
        ("riscv64", 32, 16, True),
        ("llvm -mcpu=spacemit-x60 -mabi=lp64d", 64, 16, True),
        ("llvm -mtriple=x86_64-linux-gnu", 16, 16, False),
        ("llvm -mcpu=core-avx2", 32, 16, True),
        ("llvm -mcpu=sandybridge", 32, 16, False),
        ("llvm -mcpu=znver4 -mattr=-avx512f", 32, 16, True),
        ("llvm -mcpu=x86-64 -mattr=+avx512bw,+aes", 64, 32, True),
        ("llvm -mtriple=aarch64-linux-gnu -mattr=+v8.2a,+neon,+dotprod", 16, 32, True),
        ("llvm --mcpu=neoverse-v1", 16, 32, True),
    ],
)
def test_vector_unit(text, vector_bytes, registers, has_fma):
    target = parse_target(text)
    assert (target.vector_bytes, target.vector_registers) == (vector_bytes, registers)
    assert target.has_fma == has_fma
    assert "aes" not in target.features


def test_removing_a_feature_removes_those_that_need_it():
    features = parse_target("llvm -mcpu=sapphirerapids -mattr=-avx2").features
    assert {name for name in features if name.startswith("avx")} == {"avx"}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "a target is a name"),
        (None, "a target is a name"),
        ("x86-64-v5", "Did you mean x86-64-v4"),
        ("tpu2000", "Choose from cpu, llvm"),
        ("znver4", "Write 'llvm -mcpu=znver4'"),
        ("cpu -mcpu=znver4", "takes no options"),
        ("llvm -mcpuu=znver4", "Did you mean -mcpu"),
        ("llvm -mcpu", "-mcpu=VALUE"),
        ("llvm -mcpu=znver4 -mcpu=znver3", "once"),
        ("llvm -mtriple=x86_64-linux-gnu -mcpu=haswel", "Did you mean haswell"),
        ("llvm -mtriple=aarch64-linux-gnu -mcpu=znver4", "unknown aarch64 processor"),
        ("llvm -mcpu=haswell -mattr=+avx512", "Did you mean avx512f"),
        ("llvm -mcpu=cortex-a72 -mattr=-neon", "needs neon"),
        ("llvm -mtriple=arm64-apple-darwin", "not for Linux"),
        ("llvm -mtriple=aarch64-linux-android", "not for Linux"),
        ("llvm -mtriple=armv7l-linux-gnueabihf", "unknown architecture"),
        ("llvm -libs=cblass", "Did you mean cblas"),
        ("llvm -mtriple=riscv64-linux-gnu -mabi=lp64", "one calling convention"),
        ("llvm -mtriple=riscv64-linux-gnu -mattr=+zvl256", "Did you mean zvl256b"),
        ("gfx1013", "unknown GPU 'gfx1013'. Treadle compiles only for gfx803, "),
        ("sm_70", "unknown GPU 'sm_70'. Treadle compiles only for sm_75, "),
        ("rocm -mcpu=sm_80", "unknown GPU 'sm_80'"),
        ("cuda -arch=sm_80 -mcpu=sm_90", "Give only one"),
        ("gfx906:xnack", "no setting 'xnack'. Choose from sramecc"),
        ("gfx1030:xnack-", "Write just gfx1030"),
        ("gfx906:xnack-:xnack+", "gives a setting twice"),
        ("llvm -mtriple=amdgcn-amd-amdhsa", "Name its chip"),
        ("llvm -mtriple=ve-linux -mattr=-vpu", "needs vpu on ve"),
        ("llvm -mtriple=riscv32-linux-gnu", "Did you mean riscv64"),
    ],
)
def test_refusal(text, message):
    with pytest.raises(TargetError, match=re.escape(message)):
        parse_target(text)


def test_the_labels_in_a_target_for_tvm_change_nothing():
    plain = "llvm -mtriple=aarch64-linux-gnu -mattr=+neon"
    labelled = parse_target(f"{plain} -device=arm_cpu -keys=arm_cpu,cpu -model=bcm2711")
    assert replace(labelled, name=plain) == replace(parse_target(plain), name=plain)
