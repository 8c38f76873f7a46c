"""Inputs and outputs that are not plain tensors of a known rank, as tensors that are.

`ir/interface.py` names those tensors, and `runtime/conversion.py` does the same to a call's data.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace

from treadle.errors import ModelError
from treadle.frontends.binding import Lack, UnboundInputError
from treadle.frontends.names import printable
from treadle.frontends.onnx import ragged, small, stacks
from treadle.frontends.onnx.arguments import element_type
from treadle.frontends.onnx.codes import Codes
from treadle.frontends.onnx.items import (
    Item,
    Map,
    Maps,
    Maybe,
    Nothing,
    OpenSequence,
    Ragged,
    Small,
    Stack,
    Strings,
    Tensors,
    as_tensor,
    presence,
)
from treadle.frontends.onnx.standard import (
    GraphProto,
    TensorProto,
    TypeProto,
    ValueInfoProto,
    numpy_dtype,
    tensor_type,
)
from treadle.frontends.onnx.strings import Vocabulary
from treadle.graph import match
from treadle.graph.nodes import Value
from treadle.ir.interface import (
    DATA,
    KEYS,
    PRESENT,
    SHAPES,
    STRING,
    VALUES,
    Forms,
    Interface,
    Port,
    named,
)
from treadle.ir.program import TensorInfo


class Boundary:
    def __init__(
        self,
        graph: GraphProto,
        inputs: list[ValueInfoProto],
        shapes: Mapping[str, Sequence[int]],
        forms: Forms | None,
        vocabulary: Vocabulary,
    ) -> None:
        """A shape that is given for a sequence is that of its tensors."""
        self._forms, self._vocabulary = forms, vocabulary
        self._inputs = [(info, _input_port(info, shapes.get(info.name))) for info in inputs]
        self._optional = {x.name for x in graph.output if x.type.HasField("optional_type")}
        self._outputs: list[Port] = []
        sequences = {port.name for _, port in self._inputs if port.container == "sequence"}
        #: Those that are for the tensors of `declarations`.
        self.shapes = {name: shape for name, shape in shapes.items() if name not in sequences}

    @property
    def interface(self) -> Interface | None:
        """It has no outputs until there are `results`."""
        inputs, outputs = tuple(port for _, port in self._inputs), tuple(self._outputs)
        if all(x.is_plain for x in (*inputs, *outputs)) and not any(x.may_vary for x in inputs):
            return None
        return Interface(inputs, outputs, self._vocabulary.strings)

    @contextmanager
    def explaining(self) -> Iterator[None]:
        """What fails for all forms at once, as sequences of mixed ranks do, may not for one."""
        try:
            yield
        except UnboundInputError as error:
            error.interface = self.interface
            raise
        except ModelError as error:
            if self._forms is None and any(port.may_vary for _, port in self._inputs):
                raise self._lacking_forms(str(error), "Keep the ONNX file, and run that.") from None
            raise

    def declarations(self) -> list[ValueInfoProto]:
        """Of the tensors that the compiled model takes."""
        for _, port in self._inputs:
            if self._forms is None and port.shape is None:
                raise self._lacking_forms(
                    f"input '{printable(port.name)}' has no declared rank",
                    "For one, give input_shapes.",
                )
        return [each for info, port in self._inputs for each in self._parts(info, port)]

    def _lacking_forms(self, cause: str, remedy: str) -> UnboundInputError:
        infos = (
            TensorInfo(
                port.name,
                element_type(_carrier(_tensor_type(info).elem_type)),
                tuple(x.dim_value or x.dim_param or "?" for x in _tensor_type(info).shape.dim),
            )
            for info, port in self._inputs
        )
        return UnboundInputError(
            f"{cause}\n  treadle.compile(model).run(inputs) compiles such a model anew for each "
            f"case, so there is no one artifact to save. {remedy}",
            Lack(forms=True),
            tuple(infos),
            self.interface,
        )

    def items(self, tensors: Mapping[str, Value]) -> dict[str, Item]:
        """The model's own inputs."""
        return {
            info.name: self._item(info, port, [tensors[x.name] for x in self._parts(info, port)])
            for info, port in self._inputs
        }

    def results(self, items: Mapping[str, Item]) -> dict[str, Value]:
        """What the compiled model gives for the model's own outputs."""
        tensors: dict[str, Value] = {}
        for name, item in items.items():
            port, parts = self._output(name, item.element if isinstance(item, Maybe) else item)
            is_optional = name in self._optional or isinstance(item, Maybe | Nothing)
            if is_optional or not parts:  # A model needs some output.
                parts[named(name, PRESENT)] = presence(item)
            if clash := parts.keys() & tensors.keys():
                raise ModelError(f"two outputs have a tensor named '{printable(min(clash))}'")
            self._outputs.append(replace(port, is_optional=is_optional))
            tensors |= parts
        return tensors

    def _parts(self, info: ValueInfoProto, port: Port) -> Iterator[ValueInfoProto]:
        name = port.name
        code, length = _carrier(_tensor_type(info).elem_type), named(port.name, "length")
        if port.container == "map":
            yield _declared(named(name, KEYS), TensorProto.INT64, [length])
            yield _declared(named(name, VALUES), code, [length])
            return
        if self._forms is not None and port.may_vary and port.container == "sequence":
            for position, rank in enumerate(self._forms[name] or ()):
                yield _declared(named(name, position), code, [None] * rank)
            return
        if self._forms is not None and port.may_vary:
            for rank in self._forms[name] or ():
                is_open = port.shape is None
                yield _declared(name, code, [None] * rank) if is_open else _own(info, code)
            return
        if port.is_optional:
            yield _declared(named(name, PRESENT), TensorProto.BOOL, [])
        if port.container == "sequence":
            assert port.shape is not None
            yield _declared(named(name, DATA), code, [length, *port.shape])
            yield _declared(named(name, SHAPES), TensorProto.INT64, [length, len(port.shape)])
        else:
            # What stands in for an absent tensor cannot share sizes with other inputs.
            yield _declared(name, code, port.shape or ()) if port.is_optional else _own(info, code)

    def _item(self, info: ValueInfoProto, port: Port, own: list[Value]) -> Item:
        code = _tensor_type(info).elem_type
        if port.container == "map":
            keys, values = own
            return Map(
                Strings(keys) if port.key == STRING else keys,
                Strings(values) if port.element == STRING else values,
            )
        if self._forms is not None and port.may_vary:
            if self._forms[port.name] is None:
                return Nothing()
            return Tensors(tuple(own)) if port.container == "sequence" else _typed(own[0], code)
        if port.container == "tensor" and not port.is_optional:
            return _typed(own[0], code)
        uneven = frozenset(axis for axis, size in enumerate(port.shape or ()) if size is None)
        element: Value | OpenSequence
        if port.container == "sequence":
            element = ragged.of_padded(own[-2], own[-1], uneven) if uneven else Stack(own[-2])
        else:
            element = as_tensor(_typed(own[-1], code), f"the optional '{printable(port.name)}'")
        return Maybe(own[0], element) if port.is_optional else element

    def _output(self, name: str, item: Item) -> tuple[Port, dict[str, Value]]:
        match item:
            case Nothing():
                return Port(name, "float32"), {}
            case Tensors(each):
                element = _untyped(each[0])[0] if each else "float32"
                parts = {named(name, position): x for position, x in enumerate(each)}
                return Port(name, element, "sequence", length=len(each)), parts
            case Stack() | Ragged():
                data, shapes = stacks.padded(item)
                parts = {named(name, DATA): data, named(name, SHAPES): shapes}
                return Port(name, _untyped(data)[0], "sequence"), parts
            case Map():
                (key, keys), (element, values) = _untyped(item.keys), _untyped(item.values)
                parts = {named(name, KEYS): keys, named(name, VALUES): values}
                return Port(name, element, "map", key=key), parts
            case Maps():
                key, keys = _untyped(item.keys)
                numbers, texts = match.constant(keys), self._vocabulary.strings
                assert numbers is not None
                labels = tuple(texts[n] if key == STRING else n for n in numbers.tolist())
                return Port(name, "float32", "maps", key=key, keys=labels), {name: item.rows}
        element, tensor = _untyped(item)
        return Port(name, element), {name: tensor}


def _unwrapped(info: ValueInfoProto) -> TypeProto:
    return info.type.optional_type.elem_type if info.type.HasField("optional_type") else info.type


def _tensor_type(info: ValueInfoProto) -> TypeProto.Tensor:
    kind = _unwrapped(info)
    if kind.HasField("map_type"):
        return kind.map_type.value_type.tensor_type
    return (kind.sequence_type.elem_type if kind.HasField("sequence_type") else kind).tensor_type


def _input_port(info: ValueInfoProto, given: Sequence[int] | None) -> Port:
    kind, tensor = _unwrapped(info), _tensor_type(info)
    is_optional, is_sequence = info.type.HasField("optional_type"), kind.HasField("sequence_type")
    try:
        if not tensor.ByteSize() or (is_optional and kind.HasField("map_type")):
            raise ModelError(
                "only tensors, maps, and sequences and optionals of tensors are supported"
            )
        if is_sequence:
            element_type(tensor.elem_type)
        element = _element(tensor.elem_type)
        if kind.HasField("map_type"):
            key = STRING if kind.map_type.key_type == TensorProto.STRING else "int64"
            return Port(info.name, element, "map", shape=(), key=key)
    except ModelError as error:
        raise ModelError(f"input '{printable(info.name)}': {error}") from None
    shape: tuple[int | None, ...] | None = None
    if given is not None and (is_sequence or is_optional or not tensor.HasField("shape")):
        shape = tuple(map(int, given))
    elif tensor.HasField("shape"):
        sizes = (x.dim_value if x.HasField("dim_value") else -1 for x in tensor.shape.dim)
        shape = tuple(size if size >= 0 else None for size in sizes)
    return Port(info.name, element, "sequence" if is_sequence else "tensor", is_optional, shape)


def _declared(name: str, code: int, shape: Sequence[int | str | None]) -> ValueInfoProto:
    return ValueInfoProto(name=name, type=tensor_type(code, shape))


def _own(info: ValueInfoProto, code: int) -> ValueInfoProto:
    """With the dimensions that the model declares."""
    own = ValueInfoProto()
    own.CopyFrom(info)
    own.type.CopyFrom(_unwrapped(info))
    own.type.tensor_type.elem_type = code
    return own


def _element(code: int) -> str:
    if code in small.TYPES:
        return numpy_dtype(code).name
    return STRING if code == TensorProto.STRING else element_type(code).value


def _carrier(code: int) -> int:
    """The type of the tensor that stands for one of this type."""
    if code in small.TYPES:
        return TensorProto.UINT8
    return TensorProto.INT64 if code == TensorProto.STRING else code


def _typed(x: Value, code: int) -> Item:
    if code in small.TYPES:
        return Small(x, code)
    return Strings(x) if code == TensorProto.STRING else x


def _untyped(item: Item) -> tuple[str, Value]:
    if isinstance(item, Strings):
        return STRING, item.codes
    if isinstance(item, Small | Codes):
        return _element(small.type_of(item)), small.bits_of(item)
    x = as_tensor(item, "an output")
    return x.dtype.value, x
