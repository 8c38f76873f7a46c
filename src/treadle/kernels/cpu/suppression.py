"""Non-maximum suppression. A box is looked at only in its turn, beside vectors of those kept."""

from __future__ import annotations

from treadle.ir import expr as ex
from treadle.ir import index as ix
from treadle.ir.dtypes import DType
from treadle.ir.index import Index, Shape
from treadle.ir.nodes import Expr
from treadle.kernels import nests
from treadle.kernels.frame import Frame
from treadle.loops.vectorize import Lanes, vector_for


def build(frame: Frame) -> None:
    b, (*edges, candidates, threshold), lanes = frame.b, frame.node.inputs, frame.lanes
    (rows, count), most = candidates.shape, frame.result.shape[1]
    #: The edges, and the area.
    kept = frame.scratch("kept", (len(edges) + 1, ix.round_up(most, lanes)))

    def is_suppressed(box: list[Expr], taken: Index) -> Expr:
        limit = frame.read(threshold, ())

        def overlaps(other: Index) -> Expr:
            def side(low: int) -> Expr:
                start = ex.apply("max", box[low], kept.load(low, other))
                stop = ex.apply("min", box[low + 1], kept.load(low + 1, other))
                return ex.apply("max", ex.sub(stop, start), 0)

            shared = b.let(ex.mul(side(0), side(2)), "shared")
            union = ex.sub(ex.add(box[4], kept.load(4, other)), shared)
            return ex.apply("lt", limit, ex.apply("div", shared, union))

        found, first = b.variable(ex.FALSE, "found"), b.variable(ex.as_expr(0), "first")
        with b.while_(ex.apply("and", ex.apply("lt", first, taken), ex.apply("not", found))):
            start = b.symbol(first, "start")
            vector = Lanes(b, lanes, start, taken - start)
            b.assign(found, ex.reduce_lanes("max", ex.select(vector.mask, vector.map(overlaps), 0)))
            b.assign(first, start + lanes)
        return found

    def suppress(at: Shape) -> None:
        following, total = b.variable(ex.as_expr(0), "next"), b.variable(ex.as_expr(0), "total")
        with b.while_(
            ex.apply("and", ex.apply("lt", following, count), ex.apply("lt", total, most))
        ):
            number, taken = b.symbol(following, "number", 0, count - 1), b.symbol(total, "taken")
            with b.if_(frame.read(candidates, (*at, number))):
                elements = frame.elements()
                box = [elements.read(edge, (*at, number)) for edge in edges]
                box.append(b.let(ex.mul(ex.sub(box[1], box[0]), ex.sub(box[3], box[2])), "area"))
                with b.if_(ex.apply("not", is_suppressed(box, taken))):
                    for n, part in enumerate(box):
                        b.write(kept, (n, taken), part)
                    frame.write((*at, taken), ex.as_expr(number))
                    b.assign(total, taken + 1)
            b.assign(following, number + 1)
        end, none = b.symbol(total, "end", 0, most), ex.as_expr(count)
        vector_for(
            b,
            most - end,
            frame.machine.lanes(DType.i64),
            lambda i: frame.write((*at, end + i), none),
        )

    nests.run(frame, [nests.Nest((rows,), count * ix.maximum(most, lanes), suppress)])
