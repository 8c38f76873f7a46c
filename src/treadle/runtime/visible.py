"""Loads a debug build so that gdb and perf can name its functions."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence

from treadle.objects.elf import ObjectFile
from treadle.system.calls import tell_perf


class VisibleLibrary:
    """A `Library` that is loaded by LLVM, which announces each object to a debugger."""

    def __init__(self, objects: Sequence[bytes], linked: Mapping[str, int]) -> None:
        import llvmlite.binding as llvm

        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
        sizes = dict(size for data in objects for size in _function_sizes(ObjectFile(data)))
        builder = llvm.JITLibraryBuilder().add_current_process()
        for data in objects:
            builder.add_object_img(data)
        for name, address in linked.items():
            builder.import_symbol(name, address)
        for name in sizes:
            builder.export_symbol(name)
        self._jit = llvm.create_lljit_compiler()
        self._library = builder.link(self._jit, "treadle")
        if os.environ.get("TREADLE_PERF_MAP") == "1":
            tell_perf([f"{self.address(name):x} {n:x} {name}\n" for name, n in sizes.items()])

    def address(self, name: str) -> int:
        return int(self._library[name])


def _function_sizes(file: ObjectFile) -> list[tuple[str, int]]:
    """An object holds one function, which fills its section."""
    sections = dict(file.sections())
    return [
        (symbol.name, len(sections[symbol.section].contents))
        for symbol in file.symbols()
        if symbol.is_global and symbol.section in sections
    ]
