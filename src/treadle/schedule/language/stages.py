"""The stage of one operation: its loops, where it is computed, and where it is kept."""

from __future__ import annotations

import operator
from pathlib import Path
from typing import Generic, TypeVar

from treadle.frozen import frozen
from treadle.ir.index import Index
from treadle.schedule.axis import Axis, Size, ThreadAxis, as_index
from treadle.schedule.language.buffers import checked_scope
from treadle.schedule.language.declared import DeclaredIntrinsic
from treadle.schedule.language.functions import as_condition
from treadle.schedule.language.tensor import ComputeOp, Op, ScanOp, Tensor
from treadle.schedule.refusals import caller, refusal
from treadle.schedule.stage import Mark, Stage
from treadle.schedule.terms import Term, TermLike

T_co = TypeVar("T_co", covariant=True)

#: They say how to share out or unroll loops, which is decided without them.
_HINTS = (
    "unroll_explicit",
    "parallel_launch_point",
    "parallel_stride_pattern",
    "parallel_barrier_when_finish",
)


@frozen(eq=False)
class AtLoop(Generic[T_co]):
    """A request about a loop. It is checked again at the end, when the loop may have gone."""

    axis: Axis
    what: T_co
    source: str


class TensorStage(Stage):
    """The loops that compute one tensor, which `s[tensor]` gives. Its methods rearrange them."""

    def __init__(self, op: Op, scope: str = "global") -> None:
        super().__init__(op.name, (), ())
        #: Other stages know the results as those of `origin_op`, however `op` is rewritten.
        self.origin_op = op
        self.scope = scope
        self.is_output = False
        #: The line that asked for it to be inlined.
        self.inlined_by = ""
        self.attachment: AtLoop[TensorStage] | None = None
        self.store_predicate: tuple[Term, str] | None = None
        #: By the number of an axis, the factor and the offset for its stride.
        self.alignments: dict[int, tuple[int, int]] = {}
        self.is_double_buffered = False
        self.imports: list[tuple[str, str]] = []
        self.redefine(op)

    def redefine(self, op: Op) -> None:
        """Computes the same tensors in another way, with fresh loops."""
        self.op = op
        self.intrinsic: AtLoop[DeclaredIntrinsic] | None = None
        self.prefetches: list[AtLoop[tuple[Tensor, Index]]] = []
        self.auto_unrolls: list[AtLoop[int]] = []
        self.threads: dict[ThreadAxis, Axis] = {}
        if isinstance(op, ComputeOp):
            self.restart(op.axis, op.reduce_axis)
            if op.called:
                self._call(*op.called)
        elif isinstance(op, ScanOp):
            self.restart([op.scan_axis], ())

    def _call(self, intrinsic: DeclaredIntrinsic, tile: tuple[Axis, ...]) -> None:
        """The tile's loops go innermost. One of a single element gets a loop that runs once."""
        inner = list(tile) or [self.fuse()]
        self.loops = [x for x in self.loops if not any(x is each for each in inner)] + inner
        self.intrinsic = AtLoop(inner[0], intrinsic, self.op.source)

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        return self.origin_op.outputs

    @property
    def leaf_iter_vars(self) -> list[Axis]:
        return list(self.loops)

    def compute_at(self, parent: TensorStage, scope: Axis) -> None:
        """In each iteration of the parent's loop, computes the part that the iteration reads."""
        action = f"compute {self.name} at {scope!r}"
        self.computation(action)
        if not isinstance(parent, TensorStage):
            raise refusal(action, f"{parent!r} is not a stage.", "Give s[T], not the tensor T.")
        parent.position(scope, f"compute {self.name} at")
        self.attachment, self.inlined_by = AtLoop(scope, parent, caller()), ""

    def compute_inline(self) -> None:
        """Computes each element where it is read."""
        action = f"inline {self.name}"
        if self.computation(action).combiner:
            raise refusal(action, "It is a reduction.", "Use compute_at.")
        self.attachment, self.inlined_by = None, caller()

    def compute_root(self) -> None:
        self.attachment, self.inlined_by = None, ""

    def bind(self, ivar: Axis, thread_ivar: ThreadAxis) -> None:
        if not isinstance(thread_ivar, ThreadAxis):
            cause = f"{thread_ivar!r} is not a thread axis."
            raise refusal(f"bind {ivar!r} of {self.name}", cause, "Use te.thread_axis.")
        self._mark(ivar, Mark("bind", caller(), thread=thread_ivar.thread_tag))
        self.threads[thread_ivar] = ivar

    def set_scope(self, scope: str) -> None:
        self.scope = checked_scope(scope, f"set the scope of {self.name}")

    def set_store_predicate(self, predicate: TermLike) -> None:
        """Says which of the threads that share a reduction stores its result."""
        self.store_predicate = as_condition(predicate), caller()

    def storage_align(self, axis: Axis, factor: int, offset: int) -> None:
        """Pads the stride of `axis` to be `offset` more than a multiple of `factor`."""
        action = f"align {axis!r} of {self.name}"
        number = next((n for n, each in enumerate(self.axes) if each is axis), None)
        if number is None or operator.index(factor) < 1:
            cause = f"It needs one of the tensor's own axes and a positive factor, not {factor}."
            raise refusal(action, cause, f"Take the axis from s[{self.name}].op.axis.")
        self.alignments[number] = operator.index(factor), operator.index(offset)

    def double_buffer(self) -> None:
        """On a GPU, fills a second shared buffer for the next iteration while this one is read."""
        self.computation(f"double the buffer of {self.name}")
        self.is_double_buffered = True

    def prefetch(self, tensor: Tensor, var: Axis, offset: Size) -> None:
        """In each iteration, prefetches what the one `offset` later reads of `tensor`."""
        self.position(var, "prefetch at")
        distance = as_index(offset, f"prefetch at {var.name} of {self.name}")
        self.prefetches.append(AtLoop(var, (tensor, distance), caller()))

    def pragma(self, var: Axis, pragma_type: str, pragma_value: object = None) -> None:
        action = f"apply the pragma {pragma_type!r} to {self.name}"
        if not any(var is axis for axis in self.axes):
            self.position(var, "put a pragma on")
        if pragma_type == "import_llvm":
            self.imports.append((_llvm_text(pragma_value, action), caller()))
        elif pragma_type == "auto_unroll_max_step":
            steps = as_index(pragma_value, action)
            self.auto_unrolls.append(AtLoop(var, steps if isinstance(steps, int) else 0, caller()))
        elif pragma_type in ("unroll", "vectorize"):
            (self.unroll if pragma_type == "unroll" else self.vectorize)(var)
        elif pragma_type not in _HINTS:
            known = ", ".join(
                ["import_llvm", "auto_unroll_max_step", "unroll", "vectorize", *_HINTS]
            )
            raise refusal(action, "There is no such pragma.", f"Use one of {known}.")

    def tensorize(self, var: Axis, tensor_intrin: DeclaredIntrinsic) -> None:
        """Replaces this loop and those inside it, wherever they make a full tile."""
        self.position(var, "tensorize")
        self.intrinsic = AtLoop(var, tensor_intrin, caller())

    def computation(self, action: str) -> ComputeOp:
        if not isinstance(self.op, ComputeOp):
            cause = f"{self.name} was not made by te.compute."
            raise refusal(action, cause, "Schedule a copy of it, from cache_read.")
        return self.op

    def position(self, axis: Axis, verb: str, source: str = "") -> int:
        if isinstance(self.op, ScanOp) and not verb.startswith(("compute", "put")):
            cause = "Each step of a scan needs the steps before it."
            remedy = "Schedule the stages of its update."
            raise refusal(f"{verb} {axis!r} of {self.name}", cause, remedy, source)
        return super().position(axis, verb, source)

    def __repr__(self) -> str:
        return f"stage({self.name})"


def _llvm_text(value: object, action: str) -> str:
    remedy = "Give LLVM IR as text, or the path of a .ll file."
    if not isinstance(value, str | Path):
        raise refusal(action, f"Its value is {value!r}.", remedy)
    if isinstance(value, str) and ("\n" in value or not value.endswith(".ll")):
        return value
    try:
        return Path(value).read_text("utf-8-sig")
    except (OSError, ValueError) as error:
        raise refusal(action, f"{value} cannot be read: {error}.", remedy) from None
