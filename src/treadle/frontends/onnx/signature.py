"""A model's inputs: their declared types, narrowed by the shapes that the user gives."""

from collections.abc import Mapping, Sequence
from numbers import Integral

from treadle.errors import InputError, ModelError
from treadle.frontends.binding import Binding
from treadle.frontends.names import printable
from treadle.frontends.onnx.arguments import element_type
from treadle.frontends.onnx.standard import GraphProto, ValueInfoProto
from treadle.graph import ops
from treadle.graph.nodes import Value
from treadle.ir.index import Index, Symbol


def given_inputs(graph: GraphProto, binding: Binding) -> list[ValueInfoProto]:
    """One that has an initializer is a constant, unless it is overridden."""
    constants = {tensor.name for tensor in graph.initializer}.difference(binding.overridden)
    return [info for info in graph.input if info.name not in constants]


def declare_inputs(
    declared: Sequence[ValueInfoProto], shapes: Mapping[str, Sequence[int]], binding: Binding
) -> dict[str, Value]:
    names = [info.name for info in declared]
    for name in shapes:
        if name not in names:
            raise InputError(
                f"a shape is given for {name!r}, which is not an input of the model",
                f"Its inputs are: {', '.join(map(repr, names)) or 'none'}.",
            )
    # If one size is given for a named dimension, it holds wherever that name appears.
    given: dict[str, set[int]] = {}
    for info in declared:
        if info.name in shapes:
            _fix_dimensions(info, shapes[info.name], given)
    named: dict[str, Index] = {name: min(sizes) for name, sizes in given.items() if len(sizes) == 1}
    inputs = {}
    for info in declared:
        try:
            if info.name in inputs:
                raise ModelError("the model declares it twice")
            inputs[info.name] = _declare(info, shapes.get(info.name), named, binding)
        except ModelError as error:
            raise ModelError(f"input '{printable(info.name)}': {error}") from None
    return inputs


def _dimensions(info: ValueInfoProto) -> list[int | str | None] | None:
    """Each dimension's size or name, or None where it has neither."""
    if not info.type.tensor_type.HasField("shape"):
        return None
    dimensions: list[int | str | None] = []
    for dim in info.type.tensor_type.shape.dim:
        # Some exporters write -1 or "?" for a dimension that they know nothing about.
        if dim.HasField("dim_value") and dim.dim_value >= 0:
            dimensions.append(dim.dim_value)
        else:
            dimensions.append(None if dim.dim_param in ("", "?") else dim.dim_param)
    return dimensions


def _fix_dimensions(info: ValueInfoProto, shape: Sequence[int], named: dict[str, set[int]]) -> None:
    given = f"the shape {list(shape)} given for {info.name!r}"
    if not all(isinstance(size, Integral) and int(size) >= 0 for size in shape):
        raise InputError(f"{given} must consist of whole numbers that are not negative")
    dimensions = _dimensions(info)
    if dimensions is None:
        return
    if len(dimensions) != len(shape) or any(
        isinstance(dim, int) and dim != size for dim, size in zip(dimensions, shape, strict=True)
    ):
        declared = ", ".join("?" if dim is None else printable(str(dim)) for dim in dimensions)
        raise InputError(f"{given} does not fit the model, which declares [{declared}]")
    for dim, size in zip(dimensions, shape, strict=True):
        if isinstance(dim, str):
            named.setdefault(dim, set()).add(int(size))


def _declare(
    info: ValueInfoProto, given: Sequence[int] | None, named: dict[str, Index], binding: Binding
) -> Value:
    dtype = element_type(info.type.tensor_type.elem_type)
    dimensions = _dimensions(info) if given is None else [int(size) for size in given]
    assert dimensions is not None
    shape: list[Index] = []
    for axis, declared in enumerate(dimensions):
        dim = binding.sizes.get((info.name, axis), declared)
        if dim is None:
            shape.append(Symbol(f"{printable(info.name)}[{axis}]"))
        else:
            shape.append(
                dim if isinstance(dim, int) else named.setdefault(dim, Symbol(printable(dim)))
            )
    return Value(dtype, ops.checked_shape(shape))
