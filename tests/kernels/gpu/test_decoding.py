"""Attention over a paged cache, in the simulator with every check."""

from dataclasses import replace

import pytest

from tests.kernels.test_decoding import ODD, compiled, follow
from tests.support import needs
from tests.support.decoders import Layer
from tests.support.graphs import artifact_of, kernel_of
from treadle.ir.dtypes import DType
from treadle.module import Module
from treadle.plan.program import plan
from treadle.reports.resources import find_ptxas, resources_of
from treadle.targets import parse_target

#: A prompt, and then few tokens with a long context, a short one, and both.
CALLS = [(104, 0, 0), (1, 0, 0), (0, 2, 1), (1, 1, 1)]


@pytest.mark.parametrize(
    ("chip", "layer", "calls"),
    [
        ("sm_90", Layer(4, 1, 256, 64, dtype=DType.f16), CALLS),
        ("gfx942", Layer(11, 1, 132, 32, window=100, page=24), CALLS),
        ("gfx1100", replace(ODD, window=5, dtype=DType.bf16), [(9, 2, 0), (1, 1, 1)]),
        ("sm_80", Layer(2, 2, 64, 64, page=512), [(3, 0, 0), (1, 1, 0)]),
    ],
)
def test_a_context_is_divided_when_tokens_are_few(chip, layer, calls):
    artifact = artifact_of(layer.model(), chip)
    kernels = [site.kernel.rpartition("_")[0] for site in artifact.manifest.sites]
    assert kernels[-2:] == ["cached_attention", "merge_attention"]
    follow(layer, calls, compiled(Module(artifact, device="sim:check")))


@pytest.mark.parametrize(("chip", "size"), [("sm_90", 128), ("gfx906", 64)])
def test_nothing_spills(chip, size):
    find_ptxas() or needs.missing("needs ptxas (pip install nvidia-cuda-nvcc)")
    target = parse_target(chip)
    for function in plan(Layer(8, 1, size, size).model(), target, "default").functions[-2:]:
        resources = resources_of(kernel_of(function, target, back_end=True), target)
        assert resources.spills == resources.private_bytes == 0, function.name
