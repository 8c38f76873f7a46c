"""What each node of a model means in the model's opsets, and which nodes are unsupported."""

from __future__ import annotations

import inspect
import typing
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from types import NoneType
from typing import Any, TypeAlias

from treadle.errors import ModelError
from treadle.frontends.names import printable
from treadle.frontends.onnx import operators  # noqa: F401  (fills the registry)
from treadle.frontends.onnx.arguments import OTHER_FILES
from treadle.frontends.onnx.registry import (
    BY_FUNCTION_BODY,
    NEWEST_OPSET,
    OPERATORS,
    Operator,
    find_operator,
)
from treadle.frontends.onnx.standard import (
    AttributeProto,
    FunctionProto,
    ModelProto,
    NodeProto,
    OperatorSetIdProto,
    OpSchema,
    newest_opset,
    schemas,
)
from treadle.frozen import frozen

#: The version of each domain. The standard one is "".
Opsets: TypeAlias = Mapping[str, int]

#: A loop's body may be built more than once, so the work multiplies with each level.
_MAX_NESTING = 8
_MAX_CALL_DEPTH = 32
#: Functions that each call the next twice make a huge graph from a small file.
_MAX_NODES = 1 << 22
_MAX_NODES_NAMED = 3
_HARDWARE_LAYOUTS = (
    "com.microsoft.nchwc.",
    "com.ms.internal.",
    "com.microsoft.Nhwc",
    "com.microsoft.EPContext",
)
_ATTRIBUTE_TYPES = {
    int: AttributeProto.INT,
    float: AttributeProto.FLOAT,
    str: AttributeProto.STRING,
    int | None: AttributeProto.INT,
    float | None: AttributeProto.FLOAT,
    Sequence[float]: AttributeProto.FLOATS,
    Sequence[str]: AttributeProto.STRINGS,
}


@frozen
class Definition:
    """What a node of an operator may have in one opset, and what builds it."""

    #: A schema stands for its function body.
    meaning: Operator | OpSchema
    input_counts: range
    optional_inputs: frozenset[int]
    attribute_types: Mapping[str, int]
    required: frozenset[str]


def label(node: NodeProto) -> str:
    return printable(node.name or next(filter(None, node.output), node.op_type))


def domain_of(message: NodeProto | FunctionProto | OperatorSetIdProto) -> str:
    return "" if message.domain == "ai.onnx" else printable(message.domain)


def opsets_of(imports: Iterable[OperatorSetIdProto]) -> dict[str, int]:
    opsets = {domain_of(each): each.version for each in sorted(imports, key=lambda e: e.version)}
    if opsets.get("", 0) > newest_opset():
        raise ModelError(
            f"the model uses opset {opsets['']}, and the installed onnx package knows those up to "
            f"{newest_opset()}",
            "Upgrade it with: pip install --upgrade onnx",
        )
    return opsets


def all_nodes(nodes: Iterable[NodeProto], depth: int = 0) -> Iterator[tuple[NodeProto, int]]:
    """The nodes and those of their subgraphs, each with the number of subgraphs around it."""
    if depth > _MAX_NESTING:
        raise ModelError(f"the model's subgraphs are nested more than {_MAX_NESTING} deep")
    for node in nodes:
        yield node, depth
        for attribute in node.attribute:
            if attribute.type == AttributeProto.GRAPH:
                yield from all_nodes(attribute.g.node, depth + 1)


class Definitions:
    """The operators and the local functions of one model."""

    def __init__(self, model: ModelProto) -> None:
        self._functions: dict[tuple[str, str, str], FunctionProto] = {
            (domain_of(f), f.name, f.overload): f for f in model.functions
        }
        self._known: dict[tuple[str, str, int], Definition | str] = {}
        self._missing: dict[str, dict[str, None]] = {}
        self._sizes: dict[tuple[int, int], int] = {}
        if self._survey(model.graph.node, opsets_of(model.opset_import), 0, ()) > _MAX_NODES:
            raise ModelError(f"the model's functions expand to more than {_MAX_NODES:,} nodes")
        if self._missing:
            raise ModelError(
                "the model uses operators that are not supported:",
                *self._listing(),
                _remedy(self._missing),
            )

    def find(self, node: NodeProto, opsets: Opsets) -> Definition | FunctionProto | str:
        """A string describes an operator that is not supported."""
        domain = domain_of(node)
        if (function := self._functions.get((domain, node.op_type, node.overload))) is not None:
            return function
        key = domain, printable(node.op_type), opsets.get(domain, 0)
        if key not in self._known:
            self._known[key] = _define(*key)
        return self._known[key]

    def _survey(
        self, nodes: Iterable[NodeProto], opsets: Opsets, depth: int, callers: Sequence[int]
    ) -> int:
        """Notes what is not supported, and counts the nodes once every function is expanded."""
        count = 0
        for node, nesting in all_nodes(nodes, depth):
            count += 1
            found = self.find(node, opsets)
            if isinstance(found, str):
                self._missing.setdefault(found, {})[f"'{label(node)}'"] = None
            elif isinstance(found, FunctionProto):
                if id(found) in callers or len(callers) == _MAX_CALL_DEPTH:
                    raise ModelError(
                        f"the function '{printable(found.name)}' calls itself, or is called more "
                        f"than {_MAX_CALL_DEPTH} deep"
                    )
                key = id(found), nesting
                if key not in self._sizes:
                    inner = {**opsets, **opsets_of(found.opset_import)}
                    self._sizes[key] = self._survey(found.node, inner, nesting, (*callers, key[0]))
                count += self._sizes[key]
        return count

    def _listing(self) -> Iterator[str]:
        for description, names in sorted(self._missing.items()):
            more = len(names) - _MAX_NODES_NAMED
            rest = f" and {more} more" if more > 0 else ""
            yield f"{description}: {', '.join(list(names)[:_MAX_NODES_NAMED])}{rest}"


def _remedy(missing: Collection[str]) -> str:
    """Something that the reader can do, who seldom made the file."""
    if any(name.startswith(_HARDWARE_LAYOUTS) for name in missing):
        return (
            "ONNX Runtime saved this file for one processor. Give the file that it was made from, "
            "or optimize that no further than ORT_ENABLE_EXTENDED."
        )
    return OTHER_FILES


def _define(domain: str, kind: str, opset: int) -> Definition | str:
    name = f"{domain}.{kind}" if domain else kind
    if "." in kind or (name not in OPERATORS and name not in BY_FUNCTION_BODY):
        return name
    operator = find_operator(name, opset)
    if operator and not schemas.has_schema(kind, opset, domain):
        return _from_signature(operator)
    if (name in OPERATORS and not operator) or not schemas.has_schema(kind, opset, domain):
        return f"{name} in opset {opset}"
    schema = schemas.get_schema(kind, opset, domain)
    if schema.since_version > NEWEST_OPSET:
        return f"{name} as redefined in opset {schema.since_version}"
    optional = OpSchema.FormalParameterOption.Optional
    attributes: dict[str, Any] = schema.attributes
    return Definition(
        operator or schema,
        range(schema.min_input, schema.max_input + 1),
        frozenset(i for i, each in enumerate(schema.inputs) if each.option == optional),
        {name: int(each.type) for name, each in attributes.items()},
        frozenset(name for name, each in attributes.items() if each.required),
    )


def _from_signature(operator: Operator) -> Definition:
    """For an operator that the onnx package has no schema of: its annotations say the same."""
    parameters = inspect.signature(operator.function, eval_str=True).parameters.values()
    inputs = [each for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD]
    is_variadic = any(each.kind is each.VAR_POSITIONAL for each in parameters)
    most = _MAX_NODES if is_variadic else len(inputs)
    shared = inspect.signature(operator.shares or operator.function, eval_str=True).parameters
    named = (*parameters, *shared.values())
    attributes = [p for p in named if p.kind is p.KEYWORD_ONLY and p.name != "outputs"]
    return Definition(
        operator,
        range(sum(each.default is each.empty for each in inputs), most + 1),
        frozenset(
            i for i, each in enumerate(inputs) if NoneType in typing.get_args(each.annotation)
        ),
        {p.name: _ATTRIBUTE_TYPES.get(p.annotation, AttributeProto.INTS) for p in attributes},
        frozenset(each.name for each in attributes if each.default is each.empty),
    )
