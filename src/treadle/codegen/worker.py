"""The program of a worker process: answers each call from standard input, until that closes."""

from __future__ import annotations

import gc
import os
import sys
import traceback
from collections.abc import Callable

from treadle.codegen import backend, protocol  # noqa: F401  LLVM loads before the first call comes
from treadle.errors import InternalError


def serve() -> None:
    # Whatever a library prints must not get among the answers.
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    # Passes recurse over expressions, which grow deep when math functions are expanded.
    sys.setrecursionlimit(20_000)
    # IR has next to no cycles, so searching it for them is wasted time.
    gc.freeze()
    gc.set_threshold(100_000)
    while True:
        try:
            call = protocol.receive(sys.stdin.buffer)
        except EOFError:
            return
        protocol.send(answers, protocol.encode(_answer(call)))


def _answer(call: Callable[[], object]) -> object:
    try:
        return call()
    except InternalError as error:
        return protocol.Failure(str(error))
    except Exception:
        return protocol.Failure(traceback.format_exc(limit=-8))
