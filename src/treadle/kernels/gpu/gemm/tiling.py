"""Every choice that shapes a product's kernel, and the limits on those choices.

A *line* is a row of the left operand or a column of the right one. Pairs are (left, right), which
is also (rows, columns).
"""

from __future__ import annotations

from treadle.frozen import frozen
from treadle.ir.dtypes import DType
from treadle.targets.matrix import INSTRUCTIONS, MatrixInstruction, accumulator_of
from treadle.targets.target import Target

#: The widest access that one lane can make.
VECTOR_BYTES = 16
DTYPES = DType.f32, DType.f64, DType.f16, DType.bf16, DType.i8
#: What addresses, counters and masks take, beside the tiles.
SPARE_REGISTERS = 32
#: The most terms that a thread adds in one chain, if it has few sums and if it has more.
_CHAIN, CROWDED_CHAIN = 8192, 32768
_FEW_SUMS = 16


@frozen
class Tiling:
    """Plain data, so `dataclasses.asdict` serialises it. Tensile's names are in brackets."""

    #: A key of `INSTRUCTIONS`, or None for multiply-adds [MatrixInstruction].
    instruction: str | None
    #: The elements of one thread [ThreadTile], or the instructions of one wave [MIWaveTile].
    repeats: tuple[int, int]
    #: The threads [WorkGroup], or with an instruction the waves [MIWaveGroup], across the tile.
    grid: tuple[int, int]
    #: How far one step of the main loop goes along k [DepthU].
    depth: int
    #: Copies of the grid, which each take a part of every step's depth [LocalSplitU].
    local_split: int = 1
    #: Elements in one load from global memory [GlobalReadVectorWidth].
    read_widths: tuple[int, int] = (1, 1)
    #: The most elements in one load from shared memory [VectorWidth].
    vector_width: int = 1
    #: Elements in one store of the result [StoreVectorWidth].
    store_width: int = 1
    #: Elements left unused after each contiguous run of a shared tile [LdsPad].
    padding: tuple[int, int] = (0, 0)
    #: How many steps, up to 2, the loads are ahead of the arithmetic [PrefetchGlobalRead].
    prefetch: int = 1
    #: Whether steps alternate between two shared tiles, which saves a barrier [not 1LDSBuffer].
    double_buffer: bool = True
    #: Workgroups go through the result in boxes this many tiles high, or if it is negative,
    #: wide [WorkGroupMapping].
    mapping: int = 1
    #: Workgroups start k at one of this many places [StaggerU], so many bytes apart.
    stagger: int = 1
    stagger_bytes: int = 256
    #: Whether vectors that may cross an edge get a second path, so that the others stay whole.
    splits_edges: bool = False
    #: A key of `DOTS`, which multiplies bytes where no matrix instruction does.
    dot: str | None = None
    #: The padding comes only after this many runs [LdsBlockSizePerPad]. It is a power of two, and
    #: for runs along k it divides the distance between a thread's lines.
    pad_every: tuple[int, int] = (1, 1)

    @property
    def matrix(self) -> MatrixInstruction | None:
        return INSTRUCTIONS[self.instruction] if self.instruction else None

    @property
    def unit(self) -> tuple[int, int, int]:
        """The rows, columns and depth of one instruction."""
        return self.matrix.shape if self.matrix else (1, 1, 1)

    @property
    def tile(self) -> tuple[int, int]:
        """The part of the result that one workgroup makes [MacroTile]."""
        rows, columns = (self.unit[side] * self.repeats[side] * self.grid[side] for side in (0, 1))
        return rows, columns

    @property
    def threads(self) -> int:
        lanes = self.matrix.wave_size if self.matrix else 1
        return self.grid[0] * self.grid[1] * self.local_split * lanes

    @property
    def is_crowded(self) -> bool:
        """Whether a second set of sums, to add in blocks, would cost resident waves or spill."""
        return self.tile[0] * self.tile[1] * self.local_split > _FEW_SUMS * self.threads

    @property
    def plain_depth(self) -> int:
        """Up to this depth, each sum is one chain in one register."""
        chain = CROWDED_CHAIN * self.local_split if self.is_crowded else _CHAIN
        return chain // self.depth * self.depth

    def staged(self, side: int, along_depth: bool) -> int:
        """The elements of an operand's shared tile, up to a whole number of the widest loads."""
        lines = self.tile[side]
        runs, length = (lines, self.depth) if along_depth else (self.depth, lines)
        elements = runs * length + -(-runs // self.pad_every[side]) * self.padding[side]
        return -(-elements // VECTOR_BYTES) * VECTOR_BYTES

    def band(self, left_along_depth: bool) -> int:
        """The fewest neighbouring rows that every thread has the same share of."""
        return self.grid[0] * (self.unit[0] if self.matrix else self.run(0, left_along_depth))

    def run(self, side: int, along_depth: bool) -> int:
        """Without an instruction, how many of a thread's lines are neighbours."""
        return 1 if along_depth else widest(self.repeats[side], min(self.vector_width, 4))

    def sums_stride(self, dtype: DType) -> int:
        """From row to row, as the sums pass through shared memory on their way out."""
        return self.tile[1] + VECTOR_BYTES // accumulator_of(dtype).size


def widest(count: int, limit: int) -> int:
    """The largest power of two that divides `count`, up to `limit`."""
    return min(count & -count, limit)


def shared_bytes(tiling: Tiling, dtype: DType, along_depth: tuple[bool, bool]) -> int:
    """The sums leave through the memory that the operands came through."""
    operands = sum(tiling.staged(side, along_depth[side]) for side in (0, 1))
    sums = tiling.local_split * tiling.band(along_depth[0]) * tiling.sums_stride(dtype)
    return max(
        operands * dtype.size * (1 + tiling.double_buffer), sums * accumulator_of(dtype).size
    )


def why_invalid(
    tiling: Tiling, dtype: DType, along_depth: tuple[bool, bool], target: Target
) -> str | None:
    """`along_depth` says of each operand whether its elements lie side by side along k."""
    gpu = target.gpu
    if gpu is None:
        return f"{target.name} is not a GPU"
    if dtype not in DTYPES:
        return f"there is no product of {dtype}, only of {', '.join(map(str, DTYPES))}"
    if tiling.instruction is not None and tiling.instruction not in gpu.matrix_instructions:
        return f"{target.name} has no instruction {tiling.instruction}"
    if tiling.matrix and tiling.matrix.dtype is not dtype:
        return f"{tiling.instruction} multiplies {tiling.matrix.dtype}, not {dtype}"
    if reason := _why_inconsistent(tiling, along_depth):
        return reason
    needs = (
        ("threads", tiling.threads, gpu.max_threads),
        ("bytes of shared memory", shared_bytes(tiling, dtype, along_depth), gpu.shared_bytes),
        ("registers a thread", _fewest_registers(tiling, dtype), gpu.registers),
    )
    for what, needed, most in needs:
        if needed > most:
            return f"it needs {needed} {what}, and {target.name} has {most}"
    return None


def _why_inconsistent(tiling: Tiling, along_depth: tuple[bool, bool]) -> str | None:
    counts = *tiling.repeats, *tiling.grid, tiling.depth, tiling.local_split, abs(tiling.mapping)
    if min(*counts, tiling.stagger, tiling.stagger_bytes) < 1 or min(tiling.padding) < 0:
        return "a count is less than 1, or the padding is negative"
    if tiling.prefetch not in range(2 + tiling.double_buffer):
        return "loads can be one step ahead, or with two shared tiles two"
    for width in (*tiling.read_widths, tiling.vector_width, tiling.store_width):
        if width not in (1, 2, 4, 8, 16):
            return f"a vector of {width} elements is not 1, 2, 4, 8 or 16 wide"
    if tiling.depth % (least := tiling.local_split * tiling.unit[2]):
        return f"the depth {tiling.depth} is not a multiple of {least}, which one round takes"
    for side, name in enumerate(("left", "right")):
        length = tiling.depth if along_depth[side] else tiling.tile[side]
        if length % (width := tiling.read_widths[side]):
            return f"loads of {width} do not divide the {name} tile's runs of {length}"
    if tiling.tile[1] % tiling.store_width:
        return f"stores of {tiling.store_width} do not divide the {tiling.tile[1]} columns"
    return None


def _fewest_registers(tiling: Tiling, dtype: DType) -> int:
    rows, columns = tiling.tile
    sums = rows * columns * tiling.local_split * accumulator_of(dtype).size
    in_flight = (rows + columns) * tiling.depth * dtype.size
    return (sums + in_flight) // (4 * tiling.threads) + SPARE_REGISTERS
