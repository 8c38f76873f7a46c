"""Refusals in the user's terms: the thing, its file and line, the cause and the remedy."""

from __future__ import annotations

import os
import sys
from types import FrameType

from treadle.errors import ScheduleError

#: `with` blocks of the IR builder are entered through contextlib.
_NOT_THE_USER = ("treadle", "contextlib")


def caller() -> str:
    """The file and line of the innermost call from outside Treadle."""
    frame: FrameType = sys._getframe()
    while frame.f_back and frame.f_globals.get("__name__", "").partition(".")[0] in _NOT_THE_USER:
        frame = frame.f_back
    return f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno}"


def refusal(action: str, cause: str, remedy: str, source: str = "") -> ScheduleError:
    """`source` is the line at fault, if that is not the one which is running."""
    return ScheduleError(f"cannot {action} ({source or caller()})", cause, remedy)
