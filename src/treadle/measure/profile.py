"""Where a run's time goes, and how near each kernel comes to what this machine can do."""

from __future__ import annotations

import math
from collections.abc import Mapping

import numpy as np

from treadle.driver.compiler import compile, peak_module
from treadle.frozen import frozen
from treadle.ir.dtypes import Array
from treadle.module import KernelProfile, Module
from treadle.runtime.timing import sample

_DEFAULT_REPEAT = 10
_PEAK_SAMPLES = 5
#: Each launch reads 8 MB of f32 from four tensors at once, which is faster than from one. Together
#: the launches read more than a cache holds.
_LAUNCHES, _STRANDS, _STRAND_SHAPE = 32, 4, (512, 1024)
#: For a launch of well under a millisecond, which a busy machine seldom interrupts.
_BRIEF_STEPS, _BRIEF_SAMPLES = 512, 40


class PeakMeter:
    """Times a kernel of nothing but f32 fused multiply-adds, in the host's widest vectors."""

    def __init__(self, threads: int) -> None:
        self._module = peak_module("cpu", threads)

    def measure(self) -> float:
        """Floating-point operations a second."""
        return _best_rate(self._module, _PEAK_SAMPLES)


class BytePeakMeter:
    """Times a kernel of nothing but the host's fastest dot products of bytes."""

    def __init__(self, threads: int) -> None:
        self._module = peak_module("cpu", threads, of_bytes=True)

    def measure(self) -> float:
        """Operations a second."""
        return _best_rate(self._module, _PEAK_SAMPLES)


def measure_brief_peak(threads: int) -> float:
    """The peak to set beside the best times of single launches, which are short too."""
    return _best_rate(peak_module("cpu", threads, _BRIEF_STEPS), _BRIEF_SAMPLES)


def _best_rate(module: Module, samples: int) -> float:
    """Noise only slows a sample."""
    return max(sample(lambda: rate(module.profile({}, repeat=1)), samples))


class BandwidthMeter:
    """Times kernels that only add up what they read from main memory."""

    def __init__(self, threads: int) -> None:
        from onnx import parser

        groups = [[f"x{n}_{strand}" for strand in range(_STRANDS)] for n in range(_LAUNCHES)]
        self._arrays = {x: np.ones(_STRAND_SHAPE, np.float32) for each in groups for x in each}
        inputs = ", ".join(f"float{list(_STRAND_SHAPE)} {x}" for x in self._arrays)
        outputs = ", ".join(f"float[{_STRAND_SHAPE[0]}, 1] y{n}" for n in range(_LAUNCHES))
        nodes = " ".join(
            f"s{n} = Sum({', '.join(each)}) y{n} = ReduceSum<axes = [1]>(s{n})"
            for n, each in enumerate(groups)
        )
        header = '<ir_version: 7, opset_import: ["": 11]>'
        model = parser.parse_model(f"{header} sums ({inputs}) => ({outputs}) {{{nodes}}}")
        self._module = compile(model, threads=threads)

    def measure(self) -> float:
        """Bytes a second."""
        seconds = sorted(launch.seconds for launch in self._module.profile(self._arrays, repeat=1))
        # The very best may have found its part in a cache.
        return 4 * _STRANDS * math.prod(_STRAND_SHAPE) / seconds[len(seconds) // 4]


@frozen
class Profile:
    #: The slowest first.
    kernels: list[KernelProfile]
    #: Floating-point operations a second, on as many threads as the module has.
    peak: float

    @property
    def seconds(self) -> float:
        return sum(kernel.seconds for kernel in self.kernels)


def profile_kernels(
    module: Module, inputs: Mapping[str, Array], repeat: int | None = None
) -> Profile:
    meter = PeakMeter(module.threads)
    # The clock of a shared or hot machine drifts, so the peak is taken on both sides of the runs.
    before = meter.measure()
    kernels = module.profile(inputs, repeat or _DEFAULT_REPEAT)
    kernels.sort(key=lambda kernel: -kernel.seconds)
    return Profile(kernels, peak=max(before, meter.measure()))


def rate(kernels: list[KernelProfile]) -> float:
    """Floating-point operations a second, or 0 if they are not known."""
    seconds = sum(kernel.seconds for kernel in kernels)
    return sum(kernel.flops or 0 for kernel in kernels) / seconds if seconds else 0.0
