"""Native code that asks Linux whether the processor can run a library's kernels."""

from __future__ import annotations

from treadle.codegen.support.words import WORD, WordBuilder, eq, lt, ne
from treadle.export import constants
from treadle.export.constants import Constants, address_of, set_byte
from treadle.ir import expr as ex
from treadle.ir.index import Index
from treadle.targets import Target
from treadle.targets.processors import architecture_of

#: The first processor's description ends well within this.
_BYTES = 8192


def objection(b: WordBuilder, texts: Constants, target: Target) -> Index:
    """The address of a message if a feature is missing, or 0. If Linux does not say, none is."""
    family, base = architecture_of(target), address_of(b, constants.SYMBOL)
    if family.features_line is None:
        return 0

    def text(contents: str) -> Index:
        return base + texts.text(contents)

    found = b.variable(ex.as_expr(0), "objection")
    file = b.result("fopen", text("/proc/cpuinfo"), text(constants.READ_ONLY_CLOSE_ON_EXEC))
    with b.if_(ne(file, 0)):
        contents = b.local(_BYTES // WORD + 1)
        length = b.result("fread", contents, 1, _BYTES, file)
        b.call("fclose", file)
        set_byte(b, contents + length, 0)
        line = b.result("strstr", contents, text(f"\n{family.features_line}\t"))
        with b.if_(ne(line, 0)):
            end = b.result("strstr", line + 1, text("\n"))
            with b.if_(lt(line, end)):
                # Now every flag is between two spaces, and nothing follows the last.
                set_byte(b, end, ord(" "))
                set_byte(b, end + 1, 0)
                for feature in sorted(target.features):
                    flag = text(f" {family.features[feature].flag} ")
                    with b.if_(eq(b.result("strstr", line, flag), 0)):
                        b.assign(found, text(_message(target, feature)))
    return b.word(found)


def _message(target: Target, feature: str) -> str:
    return (
        f"the library was built for {target.name!r} ({target.cpu}), but this CPU lacks {feature}. "
        "Run it on such a machine, or compile the model for this one."
    )
