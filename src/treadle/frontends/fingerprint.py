"""The hash that stands for a model in the cache."""

from collections.abc import Sequence
from itertools import islice
from typing import NamedTuple

from blake3 import blake3

from treadle.system.calls import HUGE_PAGE
from treadle.system.threads import map_on_threads


class Contents(NamedTuple):
    data: memoryview
    #: `hash_page` of each huge page, if that was taken as they were read.
    hashes: Sequence[bytes] = ()


def hash_page(page: memoryview) -> bytes:
    """BLAKE3 is several times as fast as any hash of Python's own."""
    return blake3(page).digest()


def hash_contents(files: Sequence[Contents]) -> str:
    """A hash of the hashes of pages, so that every core takes part."""
    starts = [range(0, 0 if file.hashes else len(file.data), HUGE_PAGE) for file in files]
    missing = list(zip(files, starts, strict=True))
    pages = [file.data[start : start + HUGE_PAGE] for file, each in missing for start in each]
    hashes = iter(map_on_threads(hash_page, pages))
    root = blake3(repr([len(file.data) for file in files]).encode())
    for file, each in missing:
        root.update(b"".join(file.hashes or islice(hashes, len(each))))
    return root.hexdigest()
