"""The report, in Markdown. It describes the hardware and the software, and not whose they are."""

from __future__ import annotations

import getpass
import platform
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from importlib import metadata

from treadle.selftest.trials import Outcome
from treadle.system import machine
from treadle.targets import Target

_PACKAGES = "treadle", "llvmlite", "numpy", "ziglang", "torch"
#: From its first slash to the end of the line or the quotation, since a path may hold spaces.
_PATH = re.compile(r"(?<![\w.)\]])~?/[^\s/][^'\"\n]*")


def markdown(
    target: Target, device: str | None, cases: Mapping[str, Outcome], races: Mapping[str, Outcome]
) -> str:
    faults = {name: each.fault for name, each in {**cases, **races}.items() if each.fault}
    lines = ["# Treadle selftest", "", summary(cases, races), ""]
    lines += [f"- {name}: {value}" for name, value in _facts(target, device)]
    lines += ["", "## Results", "", "Errors are shares of NumPy's largest value.", ""]
    lines += _table(("Case", "Error", "Allowed", "Kernels"), cases)
    if races:
        lines += ["", "## Speed", "", "Milliseconds a call. Above 1, Treadle is quicker.", ""]
        lines += _table(("Case", "Treadle", "PyTorch", "Ratio"), races)
    for name, fault in faults.items():
        lines += ["", f"## Failed: {name}", ""]
        lines += [f"    {line}" for line in anonymous(fault).splitlines()]
    return "\n".join([*lines, ""])


def summary(cases: Mapping[str, Outcome], races: Mapping[str, Outcome]) -> str:
    every = [*cases.values(), *races.values()]
    return f"{sum(not each.fault for each in every)} of {len(every)} cases passed."


def anonymous(message: str) -> str:
    """Without paths, or the names of the user and the machine."""
    names = [platform.node(), platform.node().partition(".")[0]]
    with suppress(KeyError, OSError):  # A container's user may have no name.
        names.append(getpass.getuser())
    message = _PATH.sub("<path>", message)
    for name in filter(None, names):
        message = re.sub(rf"(?<!\w){re.escape(name)}(?!\w)", "<name>", message, flags=re.I)
    return message


def _facts(target: Target, device: str | None) -> Iterator[tuple[str, str]]:
    yield "Target", f"{target.name} ({target.triple}, {target.cpu})"
    yield "Device", device or "the target's own"
    yield "Processor", f"{platform.machine()}, {machine.usable_cores()} cores"
    yield "System", " ".join([platform.system(), *platform.libc_ver()])
    yield from machine.gpu_facts().items()
    yield "Python", platform.python_version()
    for package in _PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            yield package, metadata.version(package)


def _table(header: Sequence[str], rows: Mapping[str, Outcome]) -> Iterator[str]:
    yield f"| {' | '.join(header)} | |"
    yield "|---" * (len(header) + 1) + "|"
    for name, outcome in rows.items():
        figures = outcome.figures or ["-"] * (len(header) - 1)
        yield f"| {' | '.join([name, *figures, 'FAILED' if outcome.fault else 'ok'])} |"
