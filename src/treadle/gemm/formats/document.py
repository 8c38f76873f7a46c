"""YAML as a tree whose every node knows its line."""

from __future__ import annotations

import difflib
import re
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, TypeAlias

import yaml

from treadle.errors import ModelError
from treadle.system.text import read_text

#: Of a file with its aliases expanded. rocBLAS's solutions have about 500 nodes each.
MAX_NODES = 10_000_000
_MAX_DEPTH = 64
_TYPED = tuple(f"tag:yaml.org,2002:{name}" for name in ("null", "bool", "int", "float"))

Scalar: TypeAlias = "str | float | None"


@dataclass(slots=True)
class Node:
    #: A scalar, a list of nodes, or a dict from scalars to nodes.
    value: Any
    file: str
    #: For a value in a map, that of its key.
    line: int
    #: Itself and all that it holds, with aliases expanded.
    count: int = 1

    @property
    def place(self) -> str:
        return f"{self.file}:{self.line}"

    def error(self, message: str) -> ModelError:
        return ModelError(f"{self.place}: {message}")

    def mistyped(self, what: str, wanted: str) -> ModelError:
        return self.error(f"{what} must be {wanted}, not {self.describe()}.")

    def describe(self) -> str:
        if isinstance(self.value, list) and 0 < self.count <= 12:
            return f"[{', '.join(each.describe() for each in self.value)}]"
        kinds = {dict: "a map", list: "a long list", type(None): "nothing"}
        return kinds.get(type(self.value), repr(self.value)[:60])

    def items(self, what: str) -> list[Node]:
        """Of a list. Here and below, nothing counts as empty."""
        if not isinstance(self.value, list | None):
            raise self.mistyped(what, "a list")
        return self.value or []

    def one_or_many(self) -> list[Node]:
        return self.value if isinstance(self.value, list) else [self]

    def fields(self, what: str, names: Collection[str] | None = None) -> dict[Any, Node]:
        """Of a map, whose keys must be among `names`."""
        if not isinstance(self.value, dict | None):
            raise self.mistyped(what, "a map")
        for key, node in (self.value or {}).items():
            if names is not None and key not in names:
                raise node.unknown(f"key of {what}", key, names)
        return self.value or {}

    def get(self, key: str, default: Any = None) -> Node:
        """Of a map whose `fields` have been checked."""
        return (self.value or {}).get(key) or Node(default, self.file, self.line)

    def integer(self, what: str, low: int, high: int) -> int:
        is_quoted = isinstance(self.value, str) and re.fullmatch(r"-?[0-9]{1,18}", self.value)
        if not (isinstance(self.value, int) or is_quoted) or not low <= int(self.value) <= high:
            raise self.mistyped(what, f"a whole number from {low} to {high}")
        return int(self.value)

    def flag(self, key: str, default: bool = False) -> bool:
        """Of a map, like `get`."""
        if (node := self.get(key, default)).value not in (0, 1):
            raise node.mistyped(key, "True or False")
        return bool(node.value)

    def text(self, what: str) -> str:
        if not isinstance(self.value, str):
            raise self.mistyped(what, "text")
        return self.value

    def unknown(self, what: str, name: object, valid: Iterable[str]) -> ModelError:
        choices = list(valid)
        if len(choices) <= 12 and not nearest(name, choices):
            return self.error(f"unknown {what}: {name!r}. Choose from {', '.join(choices)}.")
        return self.error(f"unknown {what}: {name!r}. Did you mean {nearest(name, choices, 0)}?")


def nearest(name: object, valid: Iterable[str], cutoff: float = 0.6) -> str | None:
    by_case = {each.lower(): each for each in sorted(valid)}
    near = difflib.get_close_matches(str(name).lower(), by_case, 1, cutoff)
    return by_case[near[0]] if near else None


def read(path: Path) -> str:
    # No-break spaces come with text that was copied from a web page.
    return read_text(path).replace("\xa0", " ")


def parse(text: str, file: str, warnings: list[str]) -> Node:
    try:
        events = yaml.parse(text, getattr(yaml, "CSafeLoader", yaml.SafeLoader))
        composer = _Composer(events, file, warnings)
        starts = (each for each in events if isinstance(each, yaml.NodeEvent))
        documents = [node for each in starts if (node := composer.node(each)).value is not None]
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        mark = error.context_mark
        start = f" {error.context} from line {mark.line + 1}" if mark else ""
        raise ModelError(
            f"{file}:{line}: broken YAML: {error.problem}{start}.",
            f"The line is {''.join(text.splitlines()[line - 1 : line])[:80]!r}. "
            "Check the brackets and quotes there, and indent with spaces.",
        ) from None
    except yaml.YAMLError as error:
        cause = str(error).partition("\n")[0]
        raise ModelError(f"{file}: it is not YAML text ({cause}). Name another file.") from None
    if len(documents) > 1:
        raise documents[1].error("a second YAML document starts here. Give it a file of its own.")
    return documents[0] if documents else Node(None, file, 1)


def _typed(text: str) -> Scalar:
    loader = yaml.SafeLoader("")
    tag = loader.resolve(yaml.ScalarNode, text, (True, False))
    if tag not in _TYPED:
        return text
    try:
        value: Scalar = loader.yaml_constructors[tag](loader, yaml.ScalarNode(tag, text))
    except ValueError:
        return text
    return value


class _Composer:
    """An alias shares its anchor's nodes, so an expansion is counted and never made."""

    def __init__(self, events: Iterator[Any], file: str, warnings: list[str]) -> None:
        self._events, self._file, self._warnings = events, file, warnings
        self._anchors: dict[str, Node] = {}
        self._typed = cache(_typed)

    def node(self, event: Any, depth: int = 0) -> Node:
        node = Node(None, self._file, event.start_mark.line + 1)
        if depth > _MAX_DEPTH:
            raise node.error(f"this is nested over {_MAX_DEPTH} deep. Check the brackets.")
        if isinstance(event, yaml.AliasEvent):
            if (anchor := self._anchors.get(str(event.anchor))) is None:
                raise node.error(f"the alias *{event.anchor} has no anchor that ends before it.")
            return Node(anchor.value, node.file, node.line, anchor.count)
        if isinstance(event, yaml.ScalarEvent):
            node.value = self._typed(event.value) if event.implicit[0] else event.value
        else:
            children = []
            while not isinstance(child := next(self._events), yaml.CollectionEndEvent):
                children.append(self.node(child, depth + 1))
            node.count += sum(each.count for each in children)
            if node.count > MAX_NODES:
                raise node.error(
                    f"with its aliases expanded this has {node.count:,} nodes, and the limit is "
                    f"{MAX_NODES:,}. Use fewer aliases, or several files."
                )
            is_list = isinstance(event, yaml.SequenceStartEvent)
            node.value = children if is_list else self._map(children)
        if event.anchor:
            self._anchors[event.anchor] = node
        return node

    def _map(self, children: list[Node]) -> dict[Scalar, Node]:
        merged: dict[Scalar, Node] = {}
        own: dict[Scalar, Node] = {}
        for key, value in zip(children[::2], children[1::2], strict=True):
            if isinstance(key.value, list | dict):
                raise key.mistyped("a key", "a name or a number")
            if key.value == "<<":
                for each in value.one_or_many():
                    merged = each.fields("what `<<` merges") | merged
                continue
            if key.value in own:
                self._warnings.append(f"{key.place}: {key.value} is given again. The last counts.")
            value.line = key.line
            own[key.value] = value
        return merged | own
