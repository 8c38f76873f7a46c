"""Tiles in shared memory, and the copies that fill them.

A tile is rows of 128 bytes, in which piece `p` of row `r` lies in place `p ^ r % 8`. So the same
piece of eight rows, which `ldmatrix` reads at once, lies in different banks.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from treadle.frozen import frozen
from treadle.ir import expr as ex
from treadle.ir import nodes as ir
from treadle.ir.builder import Builder
from treadle.ir.dtypes import Array, DType
from treadle.ir.index import Index, Symbol
from treadle.ir.nodes import Expr, Type
from treadle.kernels.gpu.gemm.registers import join
from treadle.kernels.gpu.gemm.staging import is_multiple, load_vector
from treadle.kernels.gpu.pipelined.copies import Copies, Piece
from treadle.kernels.product import Operand
from treadle.targets import ptx

#: The elements of a piece, which one copy moves, and of a row.
PIECE, ROW = 8, 64
PIECES = ROW // PIECE


@frozen
class Tile:
    """Some lines, `ROW` deep. Unless it runs `along_depth`, each `ROW` of its lines are a panel."""

    pointer: Expr
    along_depth: bool

    def from_line(self, line: Index) -> Tile:
        """`line` is a multiple of `ROW`."""
        return replace(self, pointer=ex.address(self.pointer, line * ROW))

    def fragment(self, b: Builder, line: Index, k: int, lane: Index) -> Expr:
        """A lane's part of 16 lines by 16 of the depth, as the left operand of an `mma`."""
        within, lower, deeper = lane % 8, lane // 8 % 2, lane // 16
        if self.along_depth:
            row, piece = line + 8 * lower, k // PIECE + deeper
        else:
            row, piece = line // ROW * ROW + k + 8 * deeper, line // PIECE % PIECES + lower
        place = ex.address(self.pointer, (row + within) * ROW + _shuffled(b, piece, within))
        name = ptx.name_of("load_rows" if self.along_depth else "load_columns")
        words = b.call_for(Type(DType.i32, 4), name, place)
        return b.let(ex.reinterpret(words, Type(self.pointer.type.dtype, 8)))

    def piece(self, b: Builder, line: Index, number: Index) -> Expr:
        """Of a tile that runs along the depth."""
        return b.let(ex.load(self.pointer, line * ROW + _shuffled(b, number, line), PIECE))


def _shuffled(b: Builder, piece: Index, row: Index) -> Index:
    return b.symbol(ex.apply("xor", piece, row % PIECES), "piece", 0, PIECES - 1) * PIECE


def shuffle_pieces(rows: Array) -> Array:
    """Makes tiles of an array [..., rows, `ROW`], in place."""
    pieces = rows.reshape(-1, PIECES, PIECES, PIECE)
    for row in range(1, PIECES):
        pieces[:, row] = pieces[:, row, np.arange(PIECES) ^ row]
    return rows


class Copier:
    """One thread's share of filling a tile from an operand, whose vectors are `width` long.

    A piece that lies in memory as it is goes asynchronously. Any other goes through registers.
    """

    def __init__(
        self, copies: Copies, operand: Operand, width: int, lines: int, threads: int
    ) -> None:
        b, thread = copies.b, copies.thread
        self._b, self._copies, self._operand, self._width = b, copies, operand, width
        self.along_depth = operand.along_depth or width < PIECE or lines % ROW != 0
        self._is_turned = self.along_depth != operand.along_depth
        #: The line and the k at which each piece starts, where it goes, and whether it exists.
        self._pieces: list[tuple[Index, Index, Index, Expr | None]] = []
        for first in range(0, lines * PIECES, threads):
            # Neighbouring threads read neighbours in memory.
            number = first + thread
            if self._is_turned:
                row, start = number % lines, number // lines * PIECE
                place = row * ROW + _shuffled(b, number // lines, row)
            else:
                row, place = number // PIECES, number * PIECE
                start = _shuffled(b, number % PIECES, row)
            line, k = (row, start) if self.along_depth else (row // ROW * ROW + start, row % ROW)
            self._pieces.append((line, k, place, ex.less(number, lines * PIECES)))

    def copy(
        self, pointer: Expr, batch: Index, first: tuple[Index, Index], limits: Sequence[Index]
    ) -> None:
        """The tile that starts at (line, k) of a matrix with `limits` lines and depth."""
        b, dtype, stores, pieces = self._b, pointer.type.dtype, [], []
        for line, k, place, exists in self._pieces:
            with b.capture() as statements:
                vector = self._load(batch, first[0] + line, first[1] + k, limits, exists)
            if not self._is_turned and (load := _plain_load(statements, vector, dtype)):
                b.add(*statements[:-1])
                assert not isinstance(load.offset, Expr)
                start = ex.address(pointer, place - self._copies.thread * PIECE)
                pieces.append(
                    Piece(start, ex.address(load.pointer, load.offset), load.mask, exists)
                )
            else:
                b.add(*statements)
                stores.append((place, ex.convert(vector, dtype), exists))
        self._copies.start(pieces)
        # After all the loads, so that they are under way together.
        for store in stores:
            b.store(pointer, *store)

    def _load(
        self, batch: Index, line: Index, k: Index, limits: Sequence[Index], exists: Expr | None
    ) -> Expr:
        width = 1 if self._is_turned else self._width
        parts = [
            load_vector(self._b, self._operand, width, (batch, line, k + skip), limits, exists)
            for skip in range(0, PIECE, width)
        ]
        return join([(part, lane) for part in parts for lane in range(width)])


def _plain_load(statements: Sequence[ir.Stmt], vector: Expr, dtype: DType) -> ir.Load | None:
    """The last statement's load, if it alone makes the vector, from one aligned piece."""
    match statements:
        case [*_, ir.Let(variable, ir.Load(type_, _, offset, mask) as load)] if variable is vector:
            is_whole = type_ == Type(dtype, PIECE) and (mask is None or mask.type.lanes == 1)
            if is_whole and not isinstance(offset, Expr) and is_multiple(offset, PIECE):
                return load
    return None


def lies_in_pieces(b: Builder, operand: Operand, dtype: DType, limits: Sequence[Index]) -> bool:
    """Whether it runs along the depth, and no piece of it has to pass through registers."""
    at = Symbol("batch", 0), Symbol("line", 0), Symbol("piece", 0) * PIECE
    with b.capture() as statements:
        vector = load_vector(b, operand, PIECE, at, limits)
    return operand.along_depth and _plain_load(statements, vector, dtype) is not None
