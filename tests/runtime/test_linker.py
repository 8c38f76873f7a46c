import ctypes
import struct

import llvmlite.binding as llvm
import pytest

from tests.support import aarch64
from tests.support.programs import support_objects
from treadle.errors import ArtifactError, InternalError
from treadle.objects.linker import link
from treadle.runtime.library import Library
from treadle.targets import parse_target

#: `total` refers to code and constants in every way that position-independent code can. It gives
#: the sum of the powers of two up to 64, each of which comes by another kind of reference.
CALLER = """
@bytes = private constant [2 x i8] [i8 9, i8 1]
@padding = private constant [9000 x i8] zeroinitializer
@vector = private constant <2 x i64> <i64 9, i64 2>
@real = private constant double 4.0
@table = private constant [1 x ptr] [ptr @same]
declare i64 @same(i64)
declare i64 @labs(i64)

define i64 @total() {
  %byte = load volatile i8, ptr getelementptr (i8, ptr @bytes, i64 1)
  %a = zext i8 %byte to i64
  %unused = load volatile i8, ptr @padding
  %vector = load volatile <2 x i64>, ptr @vector
  %b = extractelement <2 x i64> %vector, i32 1
  %real = load volatile double, ptr @real
  %c = fptosi double %real to i64
  %d = call i64 @same(i64 8)
  %stored = load volatile ptr, ptr @table
  %e = call i64 %stored(i64 16)
  %f = call i64 @through(ptr @same, i64 32)
  %g = call i64 @through(ptr @labs, i64 -64)
  %ab = add i64 %a, %b
  %cd = add i64 %c, %d
  %ef = add i64 %e, %f
  %abcd = add i64 %ab, %cd
  %efg = add i64 %ef, %g
  %total = add i64 %abcd, %efg
  ret i64 %total
}

define internal i64 @through(ptr %function, i64 %x) {
  %result = call i64 %function(i64 %x)
  ret i64 %result
}
"""
CALLEE = """
declare i64 @labs(i64)

define i64 @same(i64 %x) {
  %negated = sub i64 0, %x
  %result = tail call i64 @labs(i64 %negated) nobuiltin
  ret i64 %result
}
"""


def assemble(text, target="cpu"):
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    machine = llvm.Target.from_triple(parse_target(target).triple).create_target_machine(
        reloc="pic", codemodel="small"
    )
    return machine.emit_object(llvm.parse_assembly(text))


def test_references_on_the_host():
    library = Library([assemble(CALLEE), assemble(CALLER)])
    assert ctypes.CFUNCTYPE(ctypes.c_int64)(library.address("total"))() == 127


def test_references_on_aarch64(tmp_path):
    image = link(assemble(text, "aarch64") for text in (CALLEE, CALLER))
    negate = image.append(struct.pack("<2I", 0xCB0003E0, 0xD65F03C0), 4)  # neg x0, x0; ret
    assert aarch64.run(image, "total", tmp_path, imports={"labs": negate})[0] == 127


@pytest.mark.parametrize("target", ["aarch64", "x86-64-v2"])
def test_the_native_runtime_needs_only_the_c_library(target):
    image = link(support_objects(parse_target(target)).values())
    assert "pthread_create" in image.imports
    assert all(hasattr(ctypes.CDLL(None), name) for name in image.imports)


def test_a_function_that_the_system_lacks():
    with pytest.raises(ArtifactError, match="calls same, which this system's C library lacks"):
        Library([assemble(CALLER)])


def test_writable_data_is_refused():
    with pytest.raises(InternalError, match="writable section"):
        link([assemble("@counter = global i64 1")])
