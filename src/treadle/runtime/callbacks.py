"""Python functions that native code calls, through which no exception can pass."""

from __future__ import annotations

import ctypes
import signal
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from types import FrameType
from typing import Any, TypeAlias

from treadle.ir.abi import Context
from treadle.system.calls import STOPPING_SIGNALS

#: For some fields of a context: how many words the function takes, and the function.
Services: TypeAlias = Mapping[Context, tuple[int, Callable[..., int | None]]]


def function_of(words: int) -> type[ctypes._CFunctionType]:
    return ctypes.CFUNCTYPE(ctypes.c_int64, *[ctypes.c_int64] * words)


@contextmanager
def serving(services: Services) -> Iterator[ctypes.Array[ctypes.c_int64]]:
    """Gives a context for one run. After an exception, that is stopped, and each service gives 0.

    The exception is raised when the block ends.
    """
    context, raised = (ctypes.c_int64 * Context.WORDS)(), list[BaseException]()

    def guarded(function: Callable[..., int | None] | None) -> Callable[..., int]:
        def callback(*words: int) -> int:
            try:
                if not raised:
                    return function(*words) or 0 if function else 0
            except BaseException as error:
                raised.append(error)
            context[Context.STOPPED] = 1
            return 0 if function else 1

        return callback

    def guard(number: int, handler: Callable[..., Any]) -> None:
        """A handler may run in a callback outside its `try`. ctypes would drop what it raised."""

        def handle(number: int, frame: FrameType | None) -> None:
            try:
                handler(number, frame)
            except BaseException as error:
                raised.append(error)
                if frame is None or frame.f_code is not poll.__code__:
                    raise

        def restore() -> None:
            if signal.getsignal(number) is handle:  # a handler may have set another
                signal.signal(number, handler)

        stack.callback(restore)
        signal.signal(number, handle)

    poll = guarded(None)
    table = {field: function_of(n)(guarded(each)) for field, (n, each) in services.items()}
    table[Context.POLL] = function_of(1)(poll)
    for field, callback in table.items():
        context[field] = ctypes.cast(callback, ctypes.c_void_p).value or 0
    with ExitStack() as stack:
        is_main = threading.current_thread() is threading.main_thread()
        for number in STOPPING_SIGNALS if is_main else ():
            if callable(handler := signal.getsignal(number)):
                guard(number, handler)
        yield context
    if raised:
        raise raised.pop()
