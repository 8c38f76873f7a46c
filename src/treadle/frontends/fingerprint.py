"""The hash that stands for a model in the cache."""

from collections.abc import Sequence

from blake3 import blake3

from treadle.system.threads import map_on_threads

_HASH_CHUNK_BYTES = 4 << 20


def hash_bytes(files: Sequence[memoryview]) -> str:
    """A hash of the hashes of chunks, so that every core takes part.

    BLAKE3 is several times as fast as any hash of Python's own.
    """
    chunks = [
        file[start : start + _HASH_CHUNK_BYTES]
        for file in files
        for start in range(0, len(file), _HASH_CHUNK_BYTES)
    ]
    root = blake3(repr([len(file) for file in files]).encode())
    for digest in map_on_threads(lambda chunk: blake3(chunk).digest(), chunks):
        root.update(digest)
    return root.hexdigest()
