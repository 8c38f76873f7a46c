"""The hash that stands for a model in the cache."""

import hashlib
from collections.abc import Sequence

from treadle.system.threads import map_on_threads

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
    for digest in map_on_threads(lambda chunk: hashlib.blake2b(chunk).digest(), chunks):
        root.update(digest)
    return root.hexdigest()
