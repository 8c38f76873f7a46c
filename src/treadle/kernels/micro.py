"""The compiler's register tile, as an intrinsic that users can give to `tensorize`."""

from __future__ import annotations

from treadle.ir.nodes import BOOL
from treadle.kernels.cpu.tile import Tile, tile_function
from treadle.kernels.cpu.tiling import choose_tile
from treadle.schedule.axis import reduce_axis
from treadle.schedule.language import ir_builder, reducers
from treadle.schedule.language.buffers import DeclaredBuffer, decl_buffer
from treadle.schedule.language.declared import DeclaredIntrinsic, decl_tensor_intrin
from treadle.schedule.language.functions import Call, size_var, var
from treadle.schedule.language.statements import Statement
from treadle.schedule.language.tensor import compute, placeholder
from treadle.schedule.refusals import refusal
from treadle.schedule.terms import Term, TermLike, as_term
from treadle.targets import parse_target

#: Steps of the sum in one pass of the tile's loop.
_UNROLLED = 4


def matmul_intrin(rows: int, columns: int, target: str = "cpu") -> DeclaredIntrinsic:
    """`c[i, j] = sum(a[i, k] * b[k, j])` in float32, for any depth, with a reset and an update.

    `a` and `c` may be slices of rows. `b` is a compact panel, as `cache_read` makes one.
    `columns` is a multiple of the target's lanes.
    """
    machine = parse_target(target)
    lanes = machine.vector_bytes // 4
    if not all(isinstance(n, int) and n > 0 for n in (rows, columns)) or columns % lanes:
        cause = f"It would have {rows} rows and {columns} columns."
        remedy = f"Use positive numbers, and a multiple of {lanes} columns."
        raise refusal("make a matmul intrinsic", cause, remedy)
    shape, depth = choose_tile(machine, columns), size_var("depth")
    a, b = placeholder((rows, depth), name="a"), placeholder((depth, columns), name="b")
    k = reduce_axis((0, depth), "k")
    c = compute((rows, columns), lambda i, j: reducers.sum(a[i, k] * b[k, j], axis=k), "c")

    def multiply(
        left: DeclaredBuffer, panel: DeclaredBuffer, out: DeclaredBuffer, adds: int
    ) -> Statement:
        ib = ir_builder.create()
        offsets = ib.allocate("int64", shape.rows, "offsets")
        for row in range(shape.rows):
            offsets[row] = as_term(left.strides[0]).astype("int64") * row

        def tile(row: TermLike, height: int, column: int) -> Term:
            vectors = min(shape.vectors, (columns - column) // lanes)
            line = machine.line_bytes // 4
            function = tile_function(
                Tile(height, vectors, lanes, columns, _UNROLLED, False, line, ())
            )
            # The first row's offset, 0, also serves as that of the one segment.
            arguments = (
                left.access_ptr("r", offset=as_term(row) * left.strides[0]),
                *(offsets.asobject(), offsets.asobject(), 1, depth),
                panel.access_ptr("r", offset=column),
                out.access_ptr("rw", offset=as_term(row) * out.strides[0] + column),
                *(out.strides[0], adds),
            )
            words = (x if x.type.scope else x.astype("int64") for x in map(as_term, arguments))
            return Call(BOOL, tuple(words), function, has_result=False)

        # Even heights: a last tile of one or two rows would wait for its own sums.
        count = -(-rows // shape.rows)
        height, taller = divmod(rows, count)
        for first, tiles, each in (
            (0, taller, height + 1),
            (taller * (height + 1), count - taller, height),
        ):
            if tiles:
                with ib.for_range(0, tiles, "tile") as n:
                    for column in range(0, columns, shape.vectors * lanes):
                        ib.emit(tile(n * each + first, each, column))
        return ib.get()

    def code(ins: list[DeclaredBuffer], outs: list[DeclaredBuffer]) -> tuple[Statement, ...]:
        ib = ir_builder.create()
        with ib.for_range(0, rows, "i") as i, ib.for_range(0, columns, "j", kind="vectorize") as j:
            ib.emit(outs[0].vstore([i, j], 0.0))
        return multiply(ins[0], ins[1], outs[0], 0), ib.get(), multiply(ins[0], ins[1], outs[0], 1)

    binds = {
        each: decl_buffer(each.shape, name=each.name, strides=[var(f"ld{each.name}"), 1])
        for each in (a, c)
    }
    return decl_tensor_intrin(c.op, code, f"matmul_{rows}x{columns}", binds)
