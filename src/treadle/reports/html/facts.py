"""What the page shows: an artifact's own account of itself, and a timed run where it can run."""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Mapping
from dataclasses import field
from typing import Any

from treadle.artifact import Artifact, formula
from treadle.codegen.objects import CompiledObject
from treadle.debug.listing import with_callees
from treadle.frozen import frozen
from treadle.ir.dtypes import Array
from treadle.ir.program import ArenaMap, Program
from treadle.ir.text import show
from treadle.measure.profile import BandwidthMeter, measure_brief_peak
from treadle.measure.timing import place_of
from treadle.module import KernelProfile, Module
from treadle.reports.describe import arena_for, describe
from treadle.runtime import Signature
from treadle.runtime.families import is_simulator, runs_here
from treadle.runtime.timing import sample

_RUNS = 10


@frozen
class Launch:
    kernel: str
    sources: tuple[str, ...]
    reads: tuple[int, ...]
    result: str
    #: Each is 0 where it is not known.
    flops: int
    traffic: int
    seconds: float


@frozen
class Roofs:
    flops_per_second: float
    bytes_per_second: float


class Listings:
    """Watches a build that makes assembly, and keeps each kernel's code with its callees'."""

    def __init__(self) -> None:
        self.code: dict[str, tuple[str, str]] = {}
        self._program: Program | None = None

    def watch(self, name: str, result: object, seconds: float) -> None:
        if isinstance(result, Program):
            self._program = result
        elif isinstance(result, list) and self._program:
            objects: dict[str, CompiledObject] = {each.name: each for each in result}
            for kernel in {site.kernel for site in self._program.sites}:
                own = self._program.stand_ins.get(kernel, kernel)
                functions = with_callees(self._program.functions, own)
                assembly = "\n".join(objects[each.name].assembly for each in functions)
                self.code[kernel] = show(functions), assembly


@frozen
class Facts:
    name: str
    #: As `describe` gives it.
    summary: dict[str, Any]
    launches: list[Launch]
    arena: ArenaMap[int] | None
    #: Where the times were taken. Empty if the model was not run.
    place: str
    roofs: Roofs | None
    #: The loop IR and the assembly of each kernel. An artifact holds neither.
    code: Mapping[str, tuple[str, str]] = field(default_factory=dict)


def gather(
    name: str,
    artifact: Artifact,
    inputs: Mapping[str, Array],
    code: Mapping[str, tuple[str, str]],
    threads: int | None = None,
    device: str | None = None,
) -> Facts:
    manifest, target = artifact.manifest, artifact.manifest.target
    sizes = Signature(manifest.inputs).bind(inputs)[1]
    profile: list[KernelProfile] = []
    place, roofs = "", None
    if manifest.entry and (device or runs_here(target)):
        module = Module(artifact, threads, device)
        # Noise only slows a launch, so its best time counts.
        runs = sample(
            lambda: module.profile(inputs, repeat=1), 1 if is_simulator(device) else _RUNS
        )
        profile = [min(same, key=lambda each: each.seconds) for same in zip(*runs, strict=True)]
        place = place_of(module, device)
        if module.device is None:
            roofs = Roofs(
                measure_brief_peak(module.threads), BandwidthMeter(module.threads).measure()
            )

    # A profile leaves out the launches that did not run.
    times: dict[object, deque[float]] = defaultdict(deque)
    for each in profile:
        times[each.kernel, each.sources].append(each.seconds)
    launches, every = [], manifest.all_sizes(sizes)
    for site in manifest.sites:
        flops, traffic = (formula.evaluate(n or 0, every) for n in (site.flops, site.traffic))
        waiting = times[site.kernel, site.sources]
        known = site.kernel, site.sources, site.reads, site.result
        launches.append(Launch(*known, flops, traffic, waiting.popleft() if waiting else 0.0))
    summary, arena = describe(artifact, sizes), arena_for(manifest, sizes)
    return Facts(name, summary, launches, arena, place, roofs, code)
