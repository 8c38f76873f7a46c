"""Assembles AMDGPU text with Clang, since llvmlite has no assembler for it."""

from __future__ import annotations

import re

from treadle.errors import ModelError, TargetError
from treadle.objects.lld import ToolFailure, find_llvm_tool, output_of

_LINES_SHOWN = 9


def assemble(text: str, name: str, target_id: str, code_object_version: int) -> bytes:
    """An object that is still to be linked. Errors call the text `name`."""
    if not (clang := find_llvm_tool("clang")):
        raise TargetError(
            f"{name} must be assembled, but there is no clang on the PATH or in ROCm. "
            "Install one with `pip install ziglang`."
        )
    options = ["-x", "assembler", "-target", "amdgcn-amd-amdhsa", f"-mcpu={target_id}"]
    options += [f"-mcode-object-version={code_object_version}"]
    # Tensile writes for waves of 64 on every chip, unless the kernel's descriptor says otherwise.
    options += [] if re.search(r"\.amdhsa_wavefront_size32\s+1", text) else ["-mwavefrontsize64"]
    try:
        return output_of([*clang, *options, "-c", f"./{name}"], {name: text.encode()})
    except ToolFailure as cause:
        lines = str(cause).splitlines()[:_LINES_SHOWN]
        raise ModelError(f"cannot assemble {name}. Correct it, or remove it.", *lines) from None
