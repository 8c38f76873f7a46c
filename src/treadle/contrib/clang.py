"""C++ as LLVM IR, for the pragma `import_llvm`."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path

from treadle.errors import InputError, TargetError
from treadle.objects.lld import ToolFailure, find_llvm_tool, output_of


def create_llvm(
    inputs: str | Sequence[str],
    output: str | None = None,
    options: Sequence[str] | None = None,
    cc: str | None = None,
) -> str:
    """Compiles source text, or the file that it names. The IR is also written to any `output`."""
    if not (compiler := (cc,) if cc else find_llvm_tool("clang")):
        raise TargetError("there is no clang on the PATH. Install one with `pip install ziglang`.")
    source, *others = [inputs] if isinstance(inputs, str) else inputs
    if others:
        raise InputError("clang writes one module for one source. Call create_llvm for each.")
    files = {} if os.path.isfile(source) else {"input.cc": source.encode()}
    command = [
        *compiler,
        "-S",
        "-emit-llvm",
        *(options or ()),
        *(files or [os.path.abspath(source)]),
    ]
    try:
        text = output_of(command, files).decode()
    except ToolFailure as cause:
        raise InputError(f"clang could not compile the source: {cause}") from None
    if output:
        Path(output).write_text(text)
    return text
