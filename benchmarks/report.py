"""Markdown tables, the targets that they miss, and the machine that they were measured on."""

import os
import platform
import sys
from dataclasses import dataclass, field
from importlib import metadata
from pathlib import Path


@dataclass
class Table:
    title: str
    caption: str
    header: tuple[str, ...]
    rows: list[tuple[str, ...]] = field(default_factory=list)
    missed: list[str] = field(default_factory=list)

    def add(self, *cells):
        self.rows.append(tuple(map(str, cells)))
        print("  " + "  ".join(self.rows[-1]), file=sys.stderr)

    def expect(self, met, miss):
        if not met:
            self.missed.append(miss)

    def __str__(self):
        widths = [max(map(len, column)) for column in zip(self.header, *self.rows, strict=True)]
        lines = [
            "| " + " | ".join(map(str.ljust, row, widths)) + " |"
            for row in (self.header, ["-" * width for width in widths], *self.rows)
        ]
        return "\n".join([f"## {self.title}", "", self.caption, "", *lines, ""])


def milliseconds(seconds):
    return f"{seconds * 1e3:.{1 if seconds >= 0.01 else 2}f} ms"


def machine(packages=("treadle", "onnxruntime", "openvino")):
    from treadle.targets import parse_target

    lines = (line.partition(":") for line in Path("/proc/cpuinfo").read_text().splitlines())
    names = (value.strip() for key, _, value in lines if key.strip() == "model name")
    target = parse_target("cpu")
    versions = ", ".join(f"{package} {metadata.version(package)}" for package in packages)
    return (
        f"{next(names, platform.machine())} ({target.cpu}, {8 * target.vector_bytes}-bit vectors), "
        f"{len(os.sched_getaffinity(0))} logical cores. "
        f"Python {platform.python_version()}, {versions}."
    )
