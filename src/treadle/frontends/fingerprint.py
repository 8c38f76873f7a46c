"""The hash that stands for a model in the cache."""

import hashlib
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from treadle.system.machine import usable_cores

_HASH_CHUNK_BYTES = 4 << 20


def hash_bytes(files: Sequence[memoryview]) -> str:
    """A hash of the hashes of chunks, so that every core takes part.

    Without SHA instructions, BLAKE2b is twice as fast as SHA-256.
    """
    chunks = [
        file[start : start + _HASH_CHUNK_BYTES]
        for file in files
        for start in range(0, len(file), _HASH_CHUNK_BYTES)
    ]
    root = hashlib.blake2b(repr([len(file) for file in files]).encode(), digest_size=32)
    with ThreadPoolExecutor(usable_cores()) as pool:
        for digest in pool.map(lambda chunk: hashlib.blake2b(chunk).digest(), chunks):
            root.update(digest)
    return root.hexdigest()
