"""Hand-written kernels: those that are taken, those that are replaced, and those that are wrong."""

import pytest

from tests.support.gemm import CONFIG, CUSTOM, CUSTOM_ARGUMENTS, custom_kernel, write
from treadle import ModelError
from treadle.gemm.formats import read_source
from treadle.gemm.plan import CustomPolicy, make_plans

GOOD = custom_kernel()


def plan_with(folder, text, **policy):
    if text is not None:
        write(folder, text, f"{CUSTOM}.s")
    return make_plans([read_source(write(folder, CONFIG))], None, CustomPolicy(folder, **policy))[0]


def test_a_kernel_is_assembled(tmp_path):
    plan = plan_with(tmp_path, "\ufeff" + GOOD.replace("\n", "\r\n"), is_strict=True)
    entry = plan.customs[CUSTOM].entry
    assert (entry.tile, entry.threads) == ((32, 16, 8), 64) and ("k", "%", 16) in entry.predicates
    assert not plan.warnings


@pytest.mark.parametrize(("stride", "steps"), [(0, 1), (32, 1), (48, 2), (96, 4), (128, 4)])
def test_the_stagger_stride_is_rounded_up_to_a_power_of_two(tmp_path, stride, steps):
    """A step is 8 f32. With too few of them to a stride, a short K would start past its end."""
    plan = plan_with(tmp_path, GOOD.replace("StaggerUStride: 64", f"StaggerUStride: {stride}"))
    assert plan.customs[CUSTOM].entry.custom.stagger_steps == steps


def test_tensiles_stale_first_argument(tmp_path):
    plan = plan_with(tmp_path, custom_kernel([("sizeC", "Q"), *CUSTOM_ARGUMENTS]))
    assert CUSTOM in plan.customs and "sizeC, which Tensile no longer passes" in plan.warnings[0]


@pytest.mark.parametrize(
    ("text", "policy", "cause"),
    [
        (None, {}, ".s is missing"),
        ("", {}, ".s is empty"),
        ("/* removed:\n not source */\n// see the copyright file\n", {}, ".s is empty"),
        (GOOD, {"is_excluded": True}, "custom kernels are excluded"),
        (GOOD.replace("gfx90a", "gfx908"), {}, ".s is for gfx908"),
        (GOOD.replace("gfx90a", "gfx90a:xnack-"), {}, ".s is for gfx90a:xnack-"),
    ],
    ids=["missing", "empty", "comments", "excluded", "chip", "setting"],
)
def test_an_absent_kernel_is_replaced(tmp_path, text, policy, cause):
    plan = plan_with(tmp_path, text, **policy)
    [warning] = plan.warnings
    [name] = [name for name in plan.solutions if "MT32x16x8_GRVW2_SU4_SUS64_WGM4" in name]
    assert cause in warning and name in warning and not plan.customs
    with pytest.raises(ModelError, match=f"input.yaml:15: the custom kernel {CUSTOM} .*{cause}"):
        plan_with(tmp_path, text, is_strict=True, **policy)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("s_endpgm", "s_nonsense", r"(?s)cannot assemble .*\.s:8:.*invalid instruction"),
        ("custom.config", "config", "the metadata has no custom.config"),
        ("DepthU", "Depth", r"\.s:22: .* Did you mean DepthU\?"),
        ("DataType: S", "DataType: D", "is for Cijk_Ailk_Bljk_DB, but a solution for .*_SB"),
        ("beta, .size: 4", "beta, .size: 8", "Expected beta, of 4 bytes at offset 52.* of 8 bytes"),
        ("StaggerU: 4", "StaggerU: 0", "Expected NumWorkGroups0, .* found OrigStaggerUIter"),
        ("name: padding", "name: offsetD", "Tensile passes no argument 'offsetD'"),
        ("workgroup_size: 64", "workgroup_size: 32", "must be a whole number from 64"),
        ("DepthU: 8", "GlobalSplitU: 2", "with GlobalSplitU cannot be launched"),
        (f".name: {CUSTOM}", ".name: other", "must list one kernel, named"),
        (".amdgcn_target", "//", "does not name its chip"),
    ],
)
def test_a_wrong_kernel_is_an_error(tmp_path, old, new, message):
    with pytest.raises(ModelError, match=message):
        plan_with(tmp_path, GOOD.replace(old, new))
