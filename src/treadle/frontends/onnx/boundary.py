"""Inputs and outputs that are not plain tensors of a known rank, as tensors that are.

`frontends/parts.py` names those tensors, and does the same to a call's data.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping

from treadle.errors import ModelError
from treadle.frontends import parts
from treadle.frontends.binding import Lack, UnboundInputError
from treadle.frontends.names import printable
from treadle.frontends.onnx import small
from treadle.frontends.onnx.arguments import element_type
from treadle.frontends.onnx.codes import Codes
from treadle.frontends.onnx.items import (
    Item,
    Maybe,
    Nothing,
    Small,
    Stack,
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
from treadle.frontends.parts import Declared, Forms
from treadle.graph.nodes import Value
from treadle.ir.dtypes import DType
from treadle.ir.program import TensorInfo


def _element(info: ValueInfoProto) -> tuple[TypeProto, bool]:
    """The type of its tensors, and whether they are in a sequence."""
    kind = info.type.optional_type.elem_type if info.type.HasField("optional_type") else info.type
    is_sequence = kind.HasField("sequence_type")
    return (kind.sequence_type.elem_type if is_sequence else kind), is_sequence


def _declared(info: ValueInfoProto, is_input: bool) -> Declared | None:
    """None for what needs no parts, and for what cannot have them."""
    (kind, is_sequence), is_optional = _element(info), info.type.HasField("optional_type")
    code = kind.tensor_type.elem_type
    if code in small.TYPES:
        return Declared(is_sequence, is_optional, numpy_dtype(code))
    has_no_rank = is_input and not kind.tensor_type.HasField("shape")
    is_odd = is_sequence or is_optional or has_no_rank
    return Declared(is_sequence, is_optional) if is_odd and kind.HasField("tensor_type") else None


class Boundary:
    def __init__(
        self, graph: GraphProto, inputs: list[ValueInfoProto], shaped: Collection[str]
    ) -> None:
        """The inputs that are `shaped` have been given a rank."""
        self._infos = inputs
        self._inputs = {
            info.name: found
            for info in inputs
            if (found := _declared(info, True)) and (found != Declared() or info.name not in shaped)
        }
        self._outputs = {x.name: found for x in graph.output if (found := _declared(x, False))}

    def declarations(self, forms: Forms | None) -> list[ValueInfoProto]:
        """Of the tensors that the compiled model takes."""
        if forms is None and (self._inputs or self._outputs):
            raise self._unbound()
        return [each for info in self._infos for each in self._parts(info, forms or {})]

    def items(self, tensors: Mapping[str, Value], forms: Forms | None) -> dict[str, Item]:
        """The model's own inputs."""
        items: dict[str, Item] = {}
        for info in self._infos:
            own = [tensors[each.name] for each in self._parts(info, forms or {})]
            code = _element(info)[0].tensor_type.elem_type
            if forms and forms.get(info.name, ()) is None:
                items[info.name] = Nothing()
            elif _element(info)[1]:
                items[info.name] = Tensors(tuple(own))
            else:
                items[info.name] = Small(own[0], code) if code in small.TYPES else own[0]
        return items

    def results(self, items: Mapping[str, Item]) -> dict[str, Value]:
        """What the compiled model gives for the model's own outputs."""
        tensors: dict[str, Value] = {}
        for name, item in items.items():
            if name not in self._outputs:
                tensors[name] = as_tensor(item, f"the output '{printable(name)}'")
                continue
            tensors[parts.named(name, parts.PRESENT)] = presence(item)
            match item.element if isinstance(item, Maybe) else item:
                case Value() as x:
                    tensors[name] = x
                case Small() | Codes() as narrow:
                    tensors[name] = small.bits_of(narrow)
                case Tensors(each):
                    tensors |= {parts.named(name, n): x for n, x in enumerate(each)}
                case Stack(data, shapes):
                    tensors[parts.named(name, parts.DATA)] = data
                    tensors[parts.named(name, parts.SHAPES)] = shapes
        return tensors

    def _parts(self, info: ValueInfoProto, forms: Forms) -> list[ValueInfoProto]:
        if info.name not in self._inputs:
            return [info]
        kind, is_sequence = _element(info)
        code = kind.tensor_type.elem_type
        code = TensorProto.UINT8 if code in small.TYPES and not is_sequence else code
        declared = []
        for position, rank in enumerate(forms[info.name] or ()):
            name = parts.named(info.name, position) if is_sequence else info.name
            declared.append(ValueInfoProto(name=name, type=tensor_type(code, [None] * rank)))
            if kind.tensor_type.HasField("shape") and not is_sequence:
                declared[-1].type.tensor_type.shape.CopyFrom(kind.tensor_type.shape)
        return declared

    def _unbound(self) -> UnboundInputError:
        names = ", ".join(f"'{printable(name)}'" for name in {**self._inputs, **self._outputs})
        infos = []
        for info in self._infos:
            tensor = _element(info)[0].tensor_type
            try:
                is_small = tensor.elem_type in small.TYPES
                dtype = DType.u8 if is_small else element_type(tensor.elem_type)
            except ModelError as error:
                raise ModelError(f"input '{printable(info.name)}': {error}") from None
            shape = tuple(x.dim_value or x.dim_param or "?" for x in tensor.shape.dim)
            infos.append(TensorInfo(info.name, dtype, shape))
        return UnboundInputError(
            f"compiled code takes and gives tensors of a known rank and dtype, unlike {names}\n"
            "  treadle.compile(model).run(inputs) converts them at each call, so there is no one "
            "artifact to save. If only a rank is unknown, give input_shapes.",
            Lack(parts=parts.Interface(self._inputs, self._outputs)),
            tuple(infos),
        )
