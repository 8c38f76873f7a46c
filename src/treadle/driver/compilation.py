"""One compile: what its passes are told, what it reports, and its use of the cache."""

from __future__ import annotations

import logging
import time
from collections.abc import Callable, Collection
from functools import partial
from typing import TypeAlias, cast

from treadle.artifact import Artifact, cache
from treadle.artifact.image import Image
from treadle.codegen.object_cache import ObjectCache
from treadle.codegen.workers import Compiler, Workers
from treadle.driver.options import Options, target_of
from treadle.frozen import frozen
from treadle.ir.nodes import Function
from treadle.ir.pass_runner import Passes, Watch
from treadle.ir.program import Program
from treadle.system.collector import collecting_seldom
from treadle.targets import MathMode

#: Is told the stage that is starting, and the fraction of the whole compile that is done.
Progress: TypeAlias = Callable[[str, float], None]
#: A source's one duty.
FrontHalf: TypeAlias = "Callable[[Compilation], Program]"

_log = logging.getLogger(__name__)


@frozen
class Build:
    artifact: Artifact
    dumps: dict[str, str]
    #: In the compile cache, if it may be there.
    key: str = ""


class Compilation:
    """`dump` names the stages whose text is wanted. That, or a `watch`, means compiling afresh."""

    def __init__(
        self,
        name: str,
        options: Options,
        progress: Progress | None = None,
        dump: Collection[str] = (),
        watch: Watch | None = None,
    ) -> None:
        self.name, self.options, self._progress = name, options, progress
        self.target, self.math = target_of(options), cast(MathMode, options.math)
        self.passes = Passes(options.disabled_passes, watch)
        #: The text of each stage that is wanted, once it has run.
        self.dumps = dict.fromkeys(dump, "")
        self._start, self._stage = time.perf_counter(), ""
        self._early: Workers | None = None

    def report(self, stage: str, done: float) -> None:
        if stage != self._stage:
            self._stage = stage
            _log.debug("%r at %.2f s: %s", self.name, time.perf_counter() - self._start, stage)
        if self._progress:
            self._progress(stage, done)

    def has_built(self, function: Function) -> None:
        """A front half may tell of each kernel at once, so that it is compiled meanwhile."""
        from treadle.driver.back_half import start_early  # A cache hit has no use for it.

        if self._early:
            start_early(self._early, self.target, self.math, function)

    def build(self, fingerprint: str, front_half: FrontHalf) -> Build:
        """Equal fingerprints and options give equal programs, so a cache hit makes none."""
        binding = self.options.binding.fingerprint()
        settings = {**vars(self.options), "target": None, "binding": binding}
        key, write = cache.key(fingerprint, settings, self.target), partial(self._run, front_half)
        if self.passes.watch:
            built = cache.build_uncached(write)
        else:
            built = cache.get_or_build(key, write, rebuild=bool(self.dumps))
        outcome = "Compiled %r for %s" if self._stage else "Found %r for %s in the cache"
        seconds = time.perf_counter() - self._start
        _log.info(f"{outcome} in %.2f s", self.name, self.target.name, seconds)
        return Build(built, self.dumps, key)

    def build_uncached(self, program: Program, compiler: Compiler) -> Build:
        return Build(cache.build_uncached(partial(self._emit, program, compiler)), self.dumps)

    def _run(self, front_half: FrontHalf, file: Image) -> None:
        known = None if self.passes.watch else ObjectCache(*cache.room_for_objects())
        # The workers start while the front half runs.
        with collecting_seldom(), Workers(known=known) as workers:
            # A debug build changes its kernels afterwards.
            self._early = None if self.dumps or self.target.debug else workers
            self.report("Reading the model", 0.0)
            from treadle.driver.back_half import start_support  # A cache hit has no use for it.

            start_support(workers, self.target)
            self._emit(front_half(self), workers, file)

    def _emit(self, program: Program, compiler: Compiler, file: Image) -> None:
        # A cache hit needs neither.
        from treadle.driver.back_half import emit
        from treadle.ir.text import show

        arguments = file, program, self.target, self.math, compiler, self.report, bool(self.dumps)
        objects = self.passes.run("llvm", emit, *arguments)
        if "ir" in self.dumps:
            self.dumps["ir"] = show(program.functions)
        if "ll" in self.dumps:
            self.dumps["ll"] = "\n".join(each.llvm_ir for each in objects)
        if "asm" in self.dumps:
            self.dumps["asm"] = "\n".join(each.assembly for each in objects)
