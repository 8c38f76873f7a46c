"""A model on a real GPU. A run is one native call, which puts its work on a stream."""

from __future__ import annotations

import math
import threading
import weakref
from collections.abc import Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import numpy as np

from treadle.artifact import Artifact
from treadle.errors import Error
from treadle.ir import abi
from treadle.ir.dtypes import Array
from treadle.runtime.device_array import DeviceArray
from treadle.runtime.oversight import current_oversight
from treadle.runtime.support import address_of

if TYPE_CHECKING:
    from treadle.runtime.drivers import Driver
    from treadle.runtime.queues import Queue

#: Each has an arena. A caller who goes through more streams than this pays for making them anew.
_MOST_IDLE = 8


class StreamExecutable:
    """Takes over a GPU's driver. Runs from several threads, or on several streams, overlap."""

    def __init__(self, artifact: Artifact, driver: Driver) -> None:
        # These bring in the code generator, which a CPU's model does without.
        from treadle.runtime.device_executable import host_code
        from treadle.runtime.queues import Loaded

        self.device, self._lock = driver, threading.Lock()
        #: With the caller's stream that each is for, the last used last.
        self._idle: list[tuple[int | None, Queue]] = []
        # Not at exit, when the driver may have gone already.
        weakref.finalize(self, _close, self._idle, driver).atexit = False
        self._library = host_code(artifact)
        driver.load(artifact.kernels)
        self._weights = DeviceArray.upload(driver, artifact.weights)
        manifest = artifact.manifest
        self._entry = self._library.address(manifest.entry)
        self._model = Loaded(driver, manifest, artifact.kernels, self._weights.address)
        self._outputs = [
            (each.name, each.dtype.numpy, len(each.shape)) for each in manifest.outputs
        ]

    def run(
        self,
        inputs: Sequence[Array | DeviceArray],
        profile: Array | None = None,
        state: Sequence[int] = (),
        stream: int | None = None,
        waits: bool = False,
    ) -> dict[str, Any]:
        """As `Executable.run`. On a caller's stream, the outputs stay on the device.

        It then does not wait for them, unless it is told to or has state, which others may read.
        """
        if profile is None and (oversight := current_oversight()):
            profile = oversight.profile(self._model.manifest)
            waits = waits or profile is not None
        words: list[int] = []
        moves: list[int] = []
        for each in inputs:
            if not isinstance(each, DeviceArray):
                moves += len(words), address_of(each), each.nbytes, False
                words.append(0)
            else:
                if each.address % abi.ALIGNMENT or not each.address:
                    moves += len(words), each.address, each.nbytes, True
                words.append(each.address)
            words += each.shape
        words += state
        queue = self._take(stream)
        try:
            times = None if profile is None else address_of(profile)
            results = queue.run(self._entry, words, moves, times)
            outputs: dict[str, Any] = {}
            at, moves = 0, []
            for name, dtype, rank in self._outputs:
                address, shape = results[at], tuple(results[at + 1 : at + 1 + rank])
                at += 1 + rank
                if stream is None:
                    outputs[name] = array = np.empty(shape, dtype)
                    moves += address_of(array), address, array.nbytes, False
                else:
                    lease = queue.lease(address, math.prod(shape) * dtype.itemsize)
                    outputs[name] = DeviceArray(self.device, address, dtype, shape, stream, lease)
            if stream is None or waits or state:
                queue.deliver(moves)
            return outputs
        finally:
            self._put_back(stream, queue)

    def _take(self, stream: int | None) -> Queue:
        with self._lock:
            for position in range(len(self._idle) - 1, -1, -1):
                if self._idle[position][0] == stream:
                    return self._idle.pop(position)[1]
        return self._model.new_queue(stream)

    def _put_back(self, stream: int | None, queue: Queue) -> None:
        with self._lock:
            self._idle.append((stream, queue))
            oldest = self._idle.pop(0)[1] if len(self._idle) > _MOST_IDLE else None
        if oldest:
            oldest.close()


def _close(idle: list[tuple[int | None, Queue]], driver: Driver) -> None:
    while idle:
        idle.pop()[1].close()
    # After a fault a driver refuses every call, and that fault has been reported.
    with suppress(Error):
        driver.close()
