"""What a file asks for, whichever form it has."""

from __future__ import annotations

from dataclasses import dataclass, field

from treadle.errors import TargetError
from treadle.frozen import frozen
from treadle.gemm.formats.document import Node
from treadle.gemm.geometry import Parameters
from treadle.gemm.problem import ProblemType, Size
from treadle.targets import Target, parse_target
from treadle.targets.gpus import chips_of


@frozen
class Candidate:
    """A solution as a file gives it."""

    parameters: Parameters
    #: The file and line, and what tells it from the others there.
    label: str
    #: How many of the file's solutions it stands for. They differ only in unused parameters.
    count: int = 1


@frozen
class Request:
    kind: ProblemType
    candidates: list[Candidate]
    #: Those for which a winner is still to be found.
    sizes: list[Size] = field(default_factory=list)
    #: From a library-logic file: a size, the position of its candidate, and the speed.
    winners: list[tuple[Size, int, float]] = field(default_factory=list)
    is_exact_only: bool = False


@dataclass
class Source:
    name: str
    is_logic: bool = False
    #: Of logic that rocBLAS uses only when it is asked to experiment.
    is_experimental: bool = False
    #: Left as they are until they are needed, since `--arch` may replace them.
    architectures: list[Node] = field(default_factory=list)
    requests: list[Request] = field(default_factory=list)
    unused: set[str] = field(default_factory=set)
    warnings: list[str] = field(default_factory=list)


def parse_architectures(text: str) -> list[Target]:
    """Target ids between commas or semicolons, or "all"."""
    amd = chips_of("amd")
    names = text.lower().replace(",", " ").replace(";", " ").split()
    for name in names or [text]:
        if name != "all" and not name.startswith("gfx"):
            raise TargetError(f"{name!r} is not an AMD GPU. Choose from {', '.join(amd)}, or all.")
    return [parse_target(each) for name in names for each in (amd if name == "all" else [name])]
