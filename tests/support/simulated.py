"""Runs one device kernel in the simulator, on NumPy arrays."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from tests.support import hardware
from tests.support.graphs import kernel_of
from treadle.codegen.lower import lower_to_llvm
from treadle.ir import nodes as ir
from treadle.ir.device import DeviceKernel, Span
from treadle.ir.parser import parse
from treadle.sim import Simulator
from treadle.targets import Target


def device_kernel(
    function: ir.Function | str, target: Target, edit: Callable[[str], str] = str
) -> DeviceKernel:
    """`edit` changes the LLVM text, to plant a fault that the verifier would refuse."""
    function = parse(function)[0] if isinstance(function, str) else function
    if hardware.gpu:
        return kernel_of(function, target)
    parameters = tuple((each.name, isinstance(each, ir.Var)) for each in function.parameters[2:])
    text = edit(lower_to_llvm(function, target, "default"))
    return DeviceKernel(function.name, function.workgroup, parameters, b"", text)


def launch(simulator: Simulator, kernel: DeviceKernel, workgroups: int, *arguments) -> None:
    """Arrays are written in place. They lie side by side in one allocation, as in an arena."""
    arrays = [each for each in arguments if isinstance(each, np.ndarray)]
    sizes = {id(each): each.nbytes + -each.nbytes % 256 for each in arrays}
    arena = address = simulator.allocate(sum(sizes.values()))
    addresses = {}
    for key, size in sizes.items():
        addresses[key], address = address, address + size
    for array in arrays:
        simulator.upload(addresses[id(array)], array.ctypes.data, array.nbytes)
    words = [
        Span(name, addresses[id(each)], each.nbytes) if is_pointer else each
        for (name, is_pointer), each in zip(kernel.parameters, arguments, strict=True)
    ]
    simulator.launch(kernel.name, workgroups, words)
    for array in arrays:
        simulator.download(array.ctypes.data, addresses[id(array)], array.nbytes)
    simulator.free(arena)


def simulate(
    function: ir.Function | str,
    workgroups: int,
    *arguments,
    target: Target | str = "gfx906",
    checks: bool = False,
    edit: Callable[[str], str] = str,
) -> Simulator:
    target = hardware.target_for(target) if isinstance(target, str) else target
    simulator, kernel = Simulator(target, checks), device_kernel(function, target, edit)
    simulator.load([kernel])
    launch(simulator, kernel, workgroups, *arguments)
    return simulator
