"""Reads Tensile's config files, and Treadle's short form of them."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import replace

from treadle.gemm.formats import forks, parameters
from treadle.gemm.formats.document import Node
from treadle.gemm.formats.problem_types import read_problem_type, read_types
from treadle.gemm.formats.sizes import DEFAULT_SIZES, read_sizes
from treadle.gemm.formats.source import Candidate, Request, Source
from treadle.gemm.problem import TRANSPOSES, ProblemType

CONFIG_KEYS = (
    "GlobalParameters",
    "BenchmarkProblems",
    "LibraryLogic",
    "LibraryClient",
    "TestParameters",
)
SHORT_KEYS = "architectures", "problems"
#: Older files fork in several steps. Here all are one step.
_FORKS = (
    "InitialSolutionParameters",
    "BenchmarkCommonParameters",
    "ForkParameters",
    "BenchmarkForkParameters",
    "BenchmarkJoinParameters",
)
_GROUP_KEYS = *_FORKS, "JoinParameters", "BenchmarkFinalParameters", "CustomKernels"


def read_config(root: Node, source: Source) -> None:
    for section, node in root.fields("a config", CONFIG_KEYS).items():
        if section != "BenchmarkProblems":
            fields = node.fields(section)
            source.unused |= {f"{section}.{name}" for name in fields if name != "ArchitectureName"}
    if "ArchitectureName" in (logic := root.get("LibraryLogic").fields("LibraryLogic")):
        source.architectures.append(logic["ArchitectureName"])
    for problem in root.get("BenchmarkProblems").items("BenchmarkProblems"):
        if not (parts := problem.items("each of BenchmarkProblems")):
            raise problem.mistyped("each of BenchmarkProblems", "a list that starts with a type")
        kind = read_problem_type(parts[0], source)
        for group in parts[1:] or [Node(None, problem.file, problem.line)]:
            source.requests.append(_read_group(group, kind, parts[0].flag("Batched"), source))


def _read_group(group: Node, kind: ProblemType, has_batch: bool, source: Source) -> Request:
    fields = group.fields("a benchmark group", _GROUP_KEYS)
    if group.get("JoinParameters").value:
        source.unused.add("JoinParameters")
    axes: dict[str, forks.Axis] = {}
    groups, sizes = [], []
    for section in (*_FORKS, "BenchmarkFinalParameters"):
        seen = set()
        for name, node in _entries(group.get(section), section):
            if name == "ProblemSizes":
                sizes += read_sizes(node, has_batch)
            elif name == "Groups":
                groups += [_read_alternatives(each) for each in node.items("Groups")]
            else:
                if name in seen:
                    source.warnings.append(f"{node.place}: {name} is given again. The last counts.")
                seen.add(name)
                axes[name] = forks.axis_of(name, node)
    candidates = []
    if axes or groups or "CustomKernels" not in fields:
        candidates = forks.expand([*axes.values(), *groups], group, source, has_batch)
    for node in group.get("CustomKernels").items("CustomKernels"):
        name = parameters.kernel_name(node, "each of CustomKernels")
        candidates.append(Candidate({"CustomKernelName": name}, node.place))
    return Request(kind, candidates, sizes or DEFAULT_SIZES)


def _entries(node: Node, section: str) -> list[tuple[str, Node]]:
    """Tensile writes a list of maps with one key each. One map means the same."""
    maps = [node] if isinstance(node.value, dict) else node.items(section)
    return [pair for each in maps for pair in each.fields(f"each of {section}").items()]


def _read_alternatives(node: Node) -> forks.Axis:
    axis = [each.fields("an alternative of Groups") for each in node.items("each of Groups")]
    for name, value in (pair for each in axis for pair in each.items()):
        parameters.check_name(name, value)
    return axis or [{}]


def read_short_form(root: Node, source: Source) -> None:
    root.fields("the short form", SHORT_KEYS)
    source.architectures += root.get("architectures", []).one_or_many()
    for problem in root.get("problems").items("problems"):
        problem.fields("a problem", ("type", "transposes", "batches", "parameters", "sizes"))
        given = problem.get("parameters")
        axes = [forks.axis_of(name, node) for name, node in _entries(given, "parameters")]
        sizes = read_sizes(problem.get("sizes")) or DEFAULT_SIZES
        for types, transposes, batches in itertools.product(
            map(read_types, problem.get("type").one_or_many()),
            _read_choices(problem, "transposes", TRANSPOSES),
            _read_choices(problem, "batches", ("strided", "pointers")),
        ):
            kind = ProblemType(types, transposes, batches == "pointers")
            if not kind.is_complex:
                kind = replace(kind, transposes=transposes.replace("C", "T"))
            candidates = forks.expand(axes, given, source, True) if axes else []
            source.requests.append(Request(kind, candidates, sizes))


def _read_choices(problem: Node, key: str, choices: tuple[str, ...]) -> Iterator[str]:
    """The first is the default."""
    by_case = {each.lower(): each for each in choices}
    for node in problem.get(key, choices[0]).one_or_many():
        if (text := node.text(key).lower()) not in by_case:
            raise node.mistyped(key, f"one of {', '.join(choices)}")
        yield by_case[text]
