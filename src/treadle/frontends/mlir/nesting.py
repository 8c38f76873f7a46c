"""Refuses text that nests so deeply that MLIR's parser, which recurses, would run out of stack."""

from __future__ import annotations

import re
from dataclasses import dataclass

from treadle.errors import ModelError
from treadle.frontends.mlir.location import Location, Text

_DEEPEST = 1000
#: Aliases of aliases can double in length at each step. One may stand for this many others.
_MOST_IN_ALIAS = 100_000
_TOKENS = re.compile(
    r'"(?:[^"\\\n]++|\\.)*+"|//[^\n\r]*|->|<\s*=|[%^](?:\d+|[\w$.-]+)|@[\w$.]*'
    r"|(?P<alias>[#!][\w$.-]+)(?P<defines>\s*=)?"
    r"|(?P<operator>[-+*]|floordiv|ceildiv|mod)|[(\[{<>}\]),]"
)
_OPENERS = {")": "(", "]": "[", "}": "{", ">": "<"}


@dataclass
class _Tree:
    """What a bracket holds so far, or what an alias stands for."""

    bracket: str = ""
    height: int = 0
    #: Since the last comma. Each operator of an affine expression may be a level of its own.
    operators: int = 0
    tallest_operand: int = 0
    aliases: int = 1

    def add(self, operand: int = 0, operators: int = 0) -> None:
        self.tallest_operand = max(self.tallest_operand, operand)
        self.operators += operators
        self.height = max(self.height, self.tallest_operand + self.operators)


def check_nesting(file: Text, text: str) -> None:
    """`text` is the file's, with parts blanked."""
    # The first is the alias that is being defined, if one is.
    path, aliases, is_defining = [_Tree()], dict[str, _Tree](), False
    #: The operators that are open, since the parser is still inside each of them.
    pending, previous = 0, ""
    for token in _TOKENS.finditer(text):
        word, tree = token[0], path[-1]
        starts_operation = word[0] in "{%@" or (word == "(" and previous.startswith('"'))
        if len(path) == 1 and starts_operation and not previous.endswith("="):
            path[0], is_defining = _Tree(), False
        if word in ("(", "[", "{", "<"):
            path.append(_Tree(word))
        elif _OPENERS.get(word) == tree.bracket:
            pending -= path.pop().operators
            path[-1].add(tree.height + 1)
        elif word == ",":
            pending -= tree.operators
            tree.operators = tree.tallest_operand = 0
        elif token["operator"] and tree.bracket in ("(", "["):
            tree.add(operators=1)
            pending += 1
        elif token["defines"] and len(path) == 1 and token["alias"] not in aliases:
            path[0] = aliases[token["alias"]] = _Tree()
            is_defining = True
        elif used := aliases.get(token["alias"]):
            tree.add(used.height)
            path[0].aliases += used.aliases * is_defining
        previous = previous if word.startswith("//") else word
        if path[0].aliases > _MOST_IN_ALIAS:
            raise _error(file, text, token.start(), "this alias is too long when written out")
        if len(path) + max(pending, path[-1].height) > _DEEPEST:
            cause = f"regions, types, attributes or maps nest too deeply: over {_DEEPEST} levels"
            raise _error(file, text, token.start(), cause)


def _error(file: Text, text: str, position: int, cause: str) -> ModelError:
    column = len(text[text.rfind("\n", 0, position) + 1 : position].encode()) + 1
    location = Location(file, text.count("\n", 0, position) + 1, column)
    return location.error(cause, "Make it flatter, as with smaller functions or several maps.")
