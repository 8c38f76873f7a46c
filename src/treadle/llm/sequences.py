"""Sequences of tokens, and the pages of the cache that hold their keys and values."""

from __future__ import annotations

import heapq
import threading
from collections import deque
from collections.abc import Iterable, Mapping
from typing import Any, NoReturn

import numpy as np

from treadle.errors import InputError
from treadle.ir.dtypes import Array
from treadle.llm.sampling import whole_number
from treadle.module import Module

#: A longer prompt takes several passes, which bounds the memory of one.
_PASS_TOKENS = 512


class Sequence:
    """The tokens that the model has read. Its part of the cache is freed when it is dropped."""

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
        self._cache.returned.extend(self._pages)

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
        #: The state has room for `_capacity` pages, and those in the heap `_free` are not used.
        self._capacity = 0
        self._free: list[int] = []
        #: Pages on their way to `_free`. A sequence may be collected while the lock is held.
        self.returned: deque[int] = deque()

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
                if lack := self._pages_for(held + len(ids)) - len(sequence._pages):
                    lacks[sequence] = lack
            try:
                if lacks or self.returned:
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
        count = self._pages_for(length)
        spare = sequence._pages[count:]
        del sequence._ids[length:], sequence._pages[count:]
        self.returned.extend(spare)

    def _pages_for(self, tokens: int) -> int:
        return -(-tokens // self._page)

    def _reserve(self, lacks: Mapping[Sequence, int]) -> None:
        """The lowest pages are given out first, so that the top can be given back."""
        while self.returned:
            heapq.heappush(self._free, self.returned.pop())
        if (missing := sum(lacks.values()) - len(self._free)) > 0:
            self._resize(self._capacity + max(missing, self._capacity // 8))
        for sequence, count in lacks.items():
            sequence._pages += [heapq.heappop(self._free) for _ in range(count)]
        if 4 * len(self._free) >= 3 * self._capacity:
            top = 1 + max(set(range(self._capacity)).difference(self._free))
            if 4 * top <= self._capacity:
                self._resize(2 * top)

    def _resize(self, pages: int) -> None:
        """Wherever it is interrupted, the state has every page that can be given out."""
        if self._state is None:
            self._state = self._module.state(pages=0)
        if pages > self._capacity:
            self._state.resize(pages=pages)
        free = sorted(x for x in (*self._free, *range(self._capacity, pages)) if x < pages)
        self._free, self._capacity = free, pages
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
