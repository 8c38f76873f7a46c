"""Sequences of tokens, and the pages of the cache that hold their keys and values."""

from __future__ import annotations

import itertools
import threading
import weakref
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NoReturn

import numpy as np

from treadle.errors import InputError
from treadle.ir.dtypes import Array
from treadle.llm.sampling import whole_number
from treadle.module import Module

#: A longer prompt takes several passes, which bounds the memory of one.
_PASS_TOKENS = 512


class Sequence:
    """The tokens that the model has read. When it is dropped, the next pass frees its pages."""

    def __init__(self, cache: Cache) -> None:
        self._cache = cache
        self._ids: list[int] = []
        self._pages: list[int] = []

    @property
    def ids(self) -> list[int]:
        return list(self._ids)

    def extend(self, ids: Iterable[int], all_logits: bool = False) -> Array:
        """Reads more tokens. Gives the logits of the token after the last, or after each.

        If it fails, the sequence is as it was.
        """
        logits = self._cache.extend({self: ids}, all_logits)
        return logits if all_logits else logits[0]

    def truncate(self, length: int) -> None:
        """Forgets all but the first `length` tokens."""
        self._cache.truncate(self, whole_number("the length", length, 0))

    def __len__(self) -> int:
        return len(self._ids)

    def __repr__(self) -> str:
        return f"<treadle sequence of {len(self)} tokens>"

    def __del__(self) -> None:
        self._cache.may_shrink = True

    def __reduce__(self) -> NoReturn:
        raise TypeError("a sequence cannot be copied or pickled. Extend a new one with its ids.")


class Cache:
    """One state for all of a model's sequences, so that a pass can serve any of them."""

    def __init__(self, module: Module, context: int) -> None:
        self._module, self.context = module, context
        self.vocabulary = int(module.outputs[0].shape[-1])
        self._page = int(module.state_tensors[0].shape[2])
        self._state: Any = None
        self._lock = threading.Lock()
        #: A page is free if none of these has it. So no interruption can lose one.
        self._holders: weakref.WeakSet[Sequence] = weakref.WeakSet()
        #: Whether pages have been given up since the last pass.
        self.may_shrink = False

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy is empty, as sequences cannot be copied."""
        return Cache, (self._module, self.context)

    @property
    def nbytes(self) -> int:
        return int(self._state.nbytes) if self._state else 0

    def checked(self, ids: Any) -> list[int]:
        """As a list of tokens that are in the vocabulary."""
        given = ids.tolist() if hasattr(ids, "tolist") else ids
        if isinstance(given, str | bytes) or not isinstance(given, Iterable):
            remedy = " Turn text into ids with encode." * isinstance(given, str)
            raise InputError(f"token ids must be a list, not {type(ids).__name__}.{remedy}")
        tokens = []
        for each in given:
            if isinstance(each, bool) or not isinstance(each, int | np.integer):
                raise InputError(f"a token id must be a whole number, not {type(each).__name__}.")
            if not 0 <= each < self.vocabulary:
                raise InputError(
                    f"the token id {each} is outside the vocabulary, "
                    f"which has {self.vocabulary} ids from 0 on."
                )
            tokens.append(int(each))
        return tokens

    def check_room(self, held: int, added: int) -> None:
        if not added:
            raise InputError("there are no tokens to read. Give at least one.")
        if held + added > self.context:
            parts = f" ({held} held and {added} new)" if held else ""
            raise InputError(
                f"{held + added} tokens{parts} do not fit in the context of {self.context}",
                "Shorten the text, or give a larger context.",
            )

    def extend(self, additions: Mapping[Sequence, Iterable[int]], all_logits: bool) -> Array:
        """The logits have a row for each sequence, or for each token."""
        new = {self.own(sequence): self.checked(ids) for sequence, ids in additions.items()}
        return self.read(new, all_logits)

    def read(self, new: Mapping[Sequence, list[int]], all_logits: bool = False) -> Array:
        """As `extend`, for ids that have been checked."""
        with self._lock:
            lacks = {}
            for sequence, ids in new.items():
                self.check_room(held := len(sequence._ids), len(ids))
                if (lack := self._pages_for(held + len(ids)) - len(sequence._pages)) > 0:
                    lacks[sequence] = lack
            try:
                if lacks or self.may_shrink:
                    self._reserve(lacks)
                logits = self._run(new, all_logits)
            except BaseException:
                for sequence in new:
                    self._keep(sequence, len(sequence))
                raise
            for sequence, ids in new.items():
                sequence._ids += ids
        return logits

    def truncate(self, sequence: Sequence, length: int) -> None:
        with self._lock:
            if length > len(sequence):
                raise InputError(f"cannot keep {length} tokens of a sequence of {len(sequence)}.")
            self._keep(sequence, length)

    def own(self, sequence: object) -> Sequence:
        if not isinstance(sequence, Sequence) or sequence._cache is not self:
            raise InputError(f"{sequence!r} is not from this model's sequence().")
        return sequence

    def _keep(self, sequence: Sequence, length: int) -> None:
        del sequence._ids[length:], sequence._pages[self._pages_for(length) :]
        self.may_shrink = True

    def _pages_for(self, tokens: int) -> int:
        return -(-tokens // self._page)

    def _reserve(self, lacks: Mapping[Sequence, int]) -> None:
        if self._state is None:
            self._state = self._module.state(pages=0)
        self.may_shrink = False
        self._holders.update(lacks)
        holders = list(self._holders)
        used = {page for each in holders for page in each._pages}
        free = (page for page in itertools.count() if page not in used)
        needed, capacity = len(used) + sum(lacks.values()), self._state.sizes["pages"]
        if needed > capacity:
            self._state.resize(pages=max(needed, capacity + capacity // 8))
        elif 4 * needed <= capacity:
            self._shrink(2 * needed, holders, free)
        for sequence, count in lacks.items():
            sequence._pages += itertools.islice(free, count)

    def _shrink(self, pages: int, holders: list[Sequence], free: Iterator[int]) -> None:
        """The pages that are in use above the new end move below it."""
        if moves := {x: next(free) for each in holders for x in each._pages if x >= pages}:
            for info in self._module.state_tensors:
                tensor = self._state[info.name]
                tensor[list(moves.values())] = tensor[list(moves)]
                self._state[info.name] = tensor
            for each in holders:
                each._pages = [moves.get(page, page) for page in each._pages]
        self._state.resize(pages=pages)

    def _run(self, new: Mapping[Sequence, list[int]], all_logits: bool) -> Array:
        ids: list[int] = []
        positions: list[int] = []
        owners: list[int] = []
        wanted: list[int] = []
        pages: list[int] = []
        width, parts = max([len(each._pages) for each in new]), []
        for number, (sequence, own) in enumerate(new.items()):
            pages += sequence._pages + [0] * (width - len(sequence._pages))
            positions += range(len(sequence._ids), len(sequence._ids) + len(own))
            owners += [number] * len(own)
            ids += own
            wanted += range(len(ids) - (len(own) if all_logits else 1), len(ids))
        table = np.array(pages, np.int64).reshape(-1, width)
        for start in range(0, len(ids), _PASS_TOKENS):
            stop = start + _PASS_TOKENS
            inputs = {
                "ids": np.array(ids[start:stop], np.int64),
                "positions": np.array(positions[start:stop], np.int64),
                "sequences": np.array(owners[start:stop], np.int64),
                "table": table,
                "rows": np.array([n - start for n in wanted if start <= n < stop], np.int64),
            }
            parts.append(self._module.run(inputs, state=self._state)["logits"])
        return np.concatenate(parts) if parts[1:] else parts[0]
