"""The plan of a run, as data: its buffers, how long each lives, its launches and its checks.

`planner` decides it, `text` prints it, and `host` spells it in loop IR.
"""

from __future__ import annotations

from dataclasses import field
from typing import Literal

from treadle.frozen import frozen
from treadle.graph.nodes import Model
from treadle.ir.dtypes import DType
from treadle.ir.index import Index, Shape, Symbol
from treadle.ir.nodes import Function
from treadle.ir.program import ArenaMap, LaunchSite, Weight
from treadle.kernels.frame import Machine
from treadle.plan.probes import Probe


@frozen(eq=False)
class Buffer:
    """A stretch of memory, whose address only a run knows."""

    kind: Literal["weights", "scratch", "slot", "input", "state", "block"]


@frozen(eq=False)
class Block(Buffer):
    """One that holds a single tensor: an input, state, or what is allocated in mid-run."""

    shape: Shape
    size: Index


WEIGHTS = Buffer("weights")


@frozen
class Place:
    buffer: Buffer
    #: In bytes.
    offset: Index = 0
    #: What a kernel takes it to hold.
    dtype: DType = DType.u8


@frozen
class Step:
    #: The node of the model that it is for.
    source: str = field(default="", kw_only=True)


@frozen
class Allocate(Step):
    block: Block


@frozen
class Copy(Step):
    """Allocates the block too."""

    block: Block
    original: Place


@frozen
class Grow(Step):
    """The block takes the place of a smaller one, and starts with its bytes.

    Where that has too little room it moves, to twice what it needs.
    """

    block: Block
    old: Block


@frozen
class Write(Step):
    place: Place
    original: Place
    size: Index


@frozen
class Commit(Step):
    """Copies a state's next value over it, and frees that. Nothing that can fail comes later."""

    state: Block
    block: Block


@frozen
class Free(Step):
    block: Block


@frozen
class Launch(Step):
    kernel: str
    tasks: Index
    arguments: tuple[Place | Index, ...]
    site: int
    #: The bytes that the kernel may touch from each place, if its accesses are checked.
    extents: tuple[Index, ...]


@frozen
class ReadSize(Step):
    symbol: Symbol
    place: Place


@frozen
class Check(Step):
    """If it fails, the run ends with this one of the plan's `checks`."""

    number: int


@frozen
class Require(Check):
    left: Index
    relation: Literal["eq", "le"]
    right: Index
    #: The numbers in its message.
    details: tuple[Index, ...]


@frozen
class RefuseOverflow(Check):
    sums: tuple[Index, ...]
    shapes: tuple[Shape, ...]


@frozen
class Body:
    """The steps for one graph. Whatever runs it owns the outputs afterwards."""

    steps: tuple[Step, ...]
    outputs: tuple[Block, ...]


@frozen
class Region:
    """Slots and the threads' scratch memory, which share one stretch of memory."""

    scratch: Buffer
    #: Stands for the bytes from one thread's scratch memory to the next one's.
    scratch_stride: Symbol
    slots: tuple[Buffer, ...]
    #: Their sizes, and the lifetimes of the tensors in them.
    map: ArenaMap[Index]
    #: Of those tensors.
    shapes: tuple[Shape, ...]
    #: Those that have room in one of the slots.
    branches: tuple[Branch, ...]


@frozen
class Branch:
    """It has a region of its own, so that it cannot fail a run that skips it."""

    body: Body
    region: Region
    #: Of the region around it.
    slot: Buffer
    #: Stands for the bytes that it has there: all that it needs, or none.
    room: Symbol
    source: str


@frozen
class If(Step):
    condition: Place
    then: Branch
    otherwise: Branch
    #: The outputs of the branch that ran, whose shapes give the symbols in `defines`.
    results: tuple[Block, ...]
    defines: tuple[Symbol, ...]


@frozen
class Loop(Step):
    """Runs while the first carried tensor is true, and frees what each pass leaves behind."""

    #: What it takes over, to carry into the first pass.
    first: tuple[Block, ...]
    #: What the body finds, whose shapes give the symbols in `varying`.
    carried: tuple[Block, ...]
    #: Those of them that the body takes over, to free or to change in place.
    given: tuple[Block, ...]
    varying: tuple[Symbol, ...]
    #: Its outputs are what the next pass carries, and then a row for each stacked result.
    body: Body
    #: What was carried last, whose shapes give the symbols in `defines`, and then the stacks.
    results: tuple[Block, ...]
    defines: tuple[Symbol, ...]

    @property
    def reused(self) -> list[Block]:
        """The body's outputs that take memory which the pass before has finished with."""
        made = {step.block for step in self.body.steps if isinstance(step, Allocate | Copy)}
        outputs = [x for x in self.body.outputs if x in made]
        pairs = zip(self.carried, self.body.outputs, strict=False)
        unspared = {new for old, new in pairs if old in self.given}
        return [x for x in outputs if x not in unspared]


@frozen
class Plan:
    """The result of the pass `plan`."""

    #: As the kernels compute it.
    model: Model
    machine: Machine
    #: The state comes last.
    inputs: tuple[Block, ...]
    #: Its outputs are the model's but for the state, and then one for each of the `probes`.
    body: Body
    region: Region
    #: In every region: what a slot's size is rounded up to, and the bytes left after it.
    alignment: int
    gap: int
    kernels: tuple[Function, ...]
    #: Those that may give way to code which they share with others.
    sharable: tuple[Function, ...]
    probes: tuple[Probe, ...]
    #: These four are as in a `Program`.
    weights: tuple[Weight, ...]
    weight_bytes: int
    checks: tuple[tuple[str, ...], ...]
    sites: tuple[LaunchSite, ...]
