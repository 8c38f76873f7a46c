"""An artifact for the Vector Engine, run in the simulator by the host's own native runtime."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from treadle.ir import abi
from treadle.ir.dtypes import Array
from treadle.runtime import blas
from treadle.runtime.arguments import Arguments
from treadle.runtime.executable import Code, Executable, NativeContext
from treadle.runtime.support import Support, shared_support
from treadle.sim import VectorEngine


class SimulatedExecutable(Executable):
    device: VectorEngine

    def _load(self) -> tuple[Support, Code]:
        manifest = self._artifact.manifest
        linked = blas.functions() if manifest.target.blas else {}
        kernels = [site.kernel for site in manifest.sites]
        self.device = VectorEngine(self._artifact.llvm_ir, kernels, linked)
        return shared_support(abi.VERSION, VectorEngine.support()), self.device

    def _take_context(self) -> NativeContext:
        context = super()._take_context()
        self.device.poll_in(context.address)
        return context

    def run(
        self, inputs: Sequence[Array], profile: Array | None = None, state: Sequence[int] = ()
    ) -> dict[str, Array]:
        with self.device.running(inputs):
            return super().run(inputs, profile, state)

    def call(self, arguments: Arguments, profile: Array | None = None) -> list[np.generic]:
        with self.device.running([array for _, array in arguments.buffers.values()]):
            return super().call(arguments, profile)
