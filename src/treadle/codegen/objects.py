"""What the code generator makes."""

from __future__ import annotations

from dataclasses import field

from treadle.frozen import frozen


@frozen
class LlvmText:
    """A module for the host that is LLVM text already, as the simulator's are."""

    name: str
    text: str


@frozen
class CompiledObject:
    """One function as a position-independent ELF object, which finds others by their names."""

    name: str
    code: bytes
    #: The texts are empty unless they were asked for. What a simulator runs has its LLVM IR.
    llvm_ir: str = ""
    assembly: str = ""
    #: Of foreign code: each function of fixed arity that it exports, and its parameters' types.
    signatures: tuple[tuple[str, tuple[str, ...]], ...] = ()
    #: What each pass took.
    seconds: tuple[tuple[str, float], ...] = field(default=(), compare=False)


@frozen
class ForeignCode(LlvmText):
    """A module that a user wrote, for any CPU target."""
