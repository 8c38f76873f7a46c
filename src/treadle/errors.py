"""Treadle's errors. Each message names the thing, the cause and the remedy."""

from os import PathLike


class Error(Exception):
    """The base of every error that Treadle raises.

    The first argument says what failed. Each of the others, such as the cause and then the remedy,
    is an indented line under it.
    """

    def __init__(self, *lines: str) -> None:
        super().__init__("\n  ".join(lines))


class ModelError(Error):
    """The model cannot be read or compiled."""


class InputError(Error):
    """An argument, or an array given to a model, is not what was expected."""


class ScheduleError(Error):
    """A schedule cannot be applied without changing the result."""


class TargetError(Error):
    """The target is unknown, or cannot do what was asked."""


class ArtifactError(Error):
    """A compiled artifact cannot be written, read or run on this machine."""


class SimulationError(Error):
    """The simulator found a fault in a kernel."""


class InternalError(Error):
    """A fault of Treadle's own."""


class CompileFailure(InternalError):
    """A pass failed. `cause` says why and not where, and `folder` holds any reproducer."""

    def __init__(self, message: str, cause: str = "", folder: PathLike[str] | None = None) -> None:
        super().__init__(message)
        self.cause, self.folder = cause, folder


def whence(source: str) -> str:
    """What follows a kernel's name in a message: the node or the line that it came from, if any."""
    return f" (from {source})" if source else ""


def visible(text: str) -> str:
    """With escapes for what is not printable, so that a name cannot command a terminal."""
    return (
        text
        if text.isprintable()
        else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
    )
