"""Scalers, encoders and maps, which come before and after a model of `ai.onnx.ml`."""

from collections.abc import Sequence

import numpy as np

from treadle.errors import ModelError
from treadle.frontends.onnx import ml, strings
from treadle.frontends.onnx.items import Item, Map, Maps, Strings, as_tensor
from treadle.frontends.onnx.ml import DOMAIN, Tensor
from treadle.frontends.onnx.registry import operator
from treadle.graph import ops
from treadle.graph.nodes import Value
from treadle.ir.dtypes import Array, DType
from treadle.ir.index import Index, product
from treadle.ir.operations import INTEGERS


def _by_feature(numbers: Array, x: Value, what: str) -> Value:
    """One number for all the features, or one for each."""
    ops.check_rank(x, "the input", 1)
    if len(numbers) != 1:
        message = f"it has {len(numbers)} {what}, and the input has the shape ", x.shape
        ops.require(x.shape[-1], "eq", len(numbers), *message)
    return ops.constant(numbers, x.dtype)


@operator(f"{DOMAIN}.Scaler", since=1)
def scaler(x: Value, *, offset: Sequence[float] = (0,), scale: Sequence[float] = (1,)) -> Value:
    x = x if x.dtype is DType.f64 else ops.cast(x, DType.f32)
    centered = ops.sub(x, _by_feature(np.array(offset), x, "offsets"))
    return ops.cast(ops.mul(centered, _by_feature(np.array(scale), x, "scales")), DType.f32)


@operator(f"{DOMAIN}.Normalizer", since=1)
def normalizer(x: Value, *, norm: str = "MAX") -> Value:
    ops.check_choice("norm", norm, ("MAX", "L1", "L2"))
    rows = ml.rows_of(x)
    if norm == "L2":
        size = ops.sqrt(ops.reduce(ops.square(rows), "add", [1]))
    elif norm == "L1":
        size = ops.reduce(ops.absolute(rows), "add", [1])
    else:
        size = ops.reduce(ops.where(ops.is_nan(rows), -np.inf, rows), "max", [1])
    return ops.reshape(ops.div(rows, ops.where(ops.equal(size, 0), 1, size)), x.shape)


@operator(f"{DOMAIN}.Binarizer", since=1)
def binarizer(x: Value, *, threshold: float = 0.0) -> Value:
    return ops.cast(ops.less(threshold, x if x.dtype.is_float else ops.cast(x, DType.f64)), x.dtype)


@operator(f"{DOMAIN}.Imputer", since=1)
def imputer(
    x: Value,
    *,
    imputed_value_floats: Sequence[float] = (),
    imputed_value_int64s: Sequence[int] = (),
    replaced_value_float: float = 0.0,
    replaced_value_int64: int = 0,
) -> Value:
    values = imputed_value_floats if x.dtype.is_float else imputed_value_int64s
    if not values:
        raise ModelError(f"it has no imputed values for an input of {x.dtype}")
    if x.dtype.is_float:
        is_nan = np.isnan(replaced_value_float)
        is_missing = ops.is_nan(x) if is_nan else ops.equal(x, replaced_value_float)
    else:
        is_missing = ops.equal(ops.cast(x, DType.i64), replaced_value_int64)
    return ops.where(is_missing, _by_feature(np.array(values), x, "imputed values"), x)


@operator(f"{DOMAIN}.ArrayFeatureExtractor", since=1, strings=True)
def extract(x: Tensor, indices: Value) -> Tensor:
    """A vector becomes one row."""
    data, indices = ml.plain(x), as_tensor(indices, "its indices")
    ops.check_rank(data, "the input", 1)
    taken = ops.gather(data, ops.reshape(indices, [product(indices.shape)]), -1)
    return ml.like(x, ops.unsqueeze(taken, [0]) if len(data.shape) == 1 else taken)


@operator(f"{DOMAIN}.FeatureVectorizer", since=1)
def join_features(*inputs: Value, inputdimensions: Sequence[int] = ()) -> Value:
    """Each input is cut off, or filled up with zeros."""
    ops.check_length("inputdimensions", inputdimensions, len(inputs))
    ops.check_extents("inputdimensions", inputdimensions, 0)
    rows = (ml.rows_of(ops.flatten(x, 1) if len(x.shape) > 2 else x) for x in inputs)
    pairs, zero = zip(rows, inputdimensions, strict=True), ops.scalar(0, DType.f32)
    return ops.concat([ops.with_length(x, 1, length, zero) for x, length in pairs], 1)


def _one_of(what: str, *choices: Tensor | Sequence[int] | Sequence[float] | None) -> Tensor:
    """The attribute that is given, as a vector."""
    given: list[Tensor] = []
    for each in choices:
        if isinstance(each, Value | Strings):
            given.append(ml.like(each, ops.constant(ml.numbers_of(each))))
        elif each:
            given.append(ops.constant(np.array(each, "f4" if type(each[0]) is float else "i8")))
    if len(given) != 1:
        raise ModelError(f"it must have one attribute with its {what}, not {len(given)}")
    return given[0]


def _position(x: Tensor, keys: Tensor) -> Value:
    """Among the keys, or else their number."""
    data, table = ml.plain(x), ml.plain(keys)
    if isinstance(x, Strings) != isinstance(keys, Strings):
        kinds = ("strings" if isinstance(each, Strings) else "numbers" for each in (x, keys))
        raise ModelError("its input has {}, but it looks for {}".format(*kinds))
    if data.dtype.is_float or table.dtype.is_float:
        dtype = data.dtype if data.dtype is table.dtype else DType.f64
        data, table = ops.cast(data, dtype), ops.cast(table, dtype)
    return ml.position_in(ml.numbers_of(table), data)


def _mapped(x: Tensor, keys: Tensor, values: Tensor, default: Tensor) -> Tensor:
    table = ml.numbers_of(values)
    ops.check_length("its values", table, len(ml.numbers_of(keys)))
    ops.check_length("its default", ml.numbers_of(default), 1)
    if isinstance(values, Strings) != isinstance(default, Strings):
        raise ModelError("its default and its values differ in type")
    table = np.append(table, ml.numbers_of(default).astype(table.dtype))
    return ml.chosen(ml.like(values, ops.constant(table)), _position(x, keys))


@operator(f"{DOMAIN}.OneHotEncoder", since=1, strings=True)
def one_hot(
    x: Tensor,
    *,
    cats_int64s: Sequence[int] = (),
    cats_strings: Strings | None = None,
    zeros: int = 1,
) -> Value:
    categories = _one_of("categories", cats_int64s, cats_strings)
    count = len(ml.numbers_of(categories))
    if isinstance(x, Value) and x.dtype.is_float:
        x = ops.where(ops.is_nan(x), DType.i64.lowest, ops.cast(x, DType.i64))
    position = _position(x, categories)
    if not zeros:
        is_unknown = ops.cast(ops.reduce_all(ops.equal(position, count), "max"), DType.i64)
        unknown = ops.read_size(is_unknown, "unknown", 0, 1)
        ops.require(unknown, "eq", 0, "its input has a category that the encoder does not know")
    return ops.cast(ops.equal(ops.unsqueeze(position, [-1]), ops.iota(count)), DType.f32)


@operator(f"{DOMAIN}.CategoryMapper", since=1, strings=True)
def map_categories(
    x: Tensor,
    *,
    cats_int64s: Sequence[int] = (),
    cats_strings: Strings | None = None,
    default_int64: int = -1,
    default_string: Strings | None = None,
) -> Tensor:
    numbers, texts = _one_of("integers", cats_int64s), _one_of("strings", cats_strings)
    if isinstance(x, Strings):
        return _mapped(x, texts, numbers, ops.scalar(default_int64))
    return _mapped(x, numbers, texts, default_string or strings.default("_Unused"))


@operator(f"{DOMAIN}.LabelEncoder", since=1, strings=True)
def encode_by_position(
    x: Tensor,
    *,
    classes_strings: Strings | None = None,
    default_int64: int = -1,
    default_string: Strings | None = None,
) -> Tensor:
    count = len(ml.numbers_of(_one_of("classes", classes_strings)))
    return map_categories(
        x,
        cats_int64s=range(count),
        cats_strings=classes_strings,
        default_int64=default_int64,
        default_string=default_string,
    )


@operator(f"{DOMAIN}.LabelEncoder", since=2, strings=True)
def encode(
    x: Tensor,
    *,
    keys_floats: Sequence[float] = (),
    keys_int64s: Sequence[int] = (),
    keys_strings: Strings | None = None,
    keys_tensor: Tensor | None = None,
    values_floats: Sequence[float] = (),
    values_int64s: Sequence[int] = (),
    values_strings: Strings | None = None,
    values_tensor: Tensor | None = None,
    default_float: float = -0.0,
    default_int64: int = -1,
    default_string: Strings | None = None,
    default_tensor: Tensor | None = None,
) -> Tensor:
    keys = _one_of("keys", keys_floats, keys_int64s, keys_strings, keys_tensor)
    values = _one_of("values", values_floats, values_int64s, values_strings, values_tensor)
    default: Tensor
    if isinstance(values, Strings):
        default = default_string or strings.default("_Unused")
    elif values.dtype.is_float:
        default = ops.scalar(default_float, DType.f32)
    else:
        default = ops.scalar(default_int64)
    return _mapped(x, keys, values, default_tensor or default)


@operator(f"{DOMAIN}.ZipMap", since=1, strings=True)
def zip_map(
    x: Value, *, classlabels_int64s: Sequence[int] = (), classlabels_strings: Strings | None = None
) -> Maps:
    keys = ml.labels_of(classlabels_int64s, classlabels_strings)
    rows = ml.rows_of(as_tensor(x, "its input"))
    return Maps(keys, ops.with_shape(rows, (rows.shape[0], *ml.plain(keys).shape), "its input"))


def _map(item: Item) -> Map:
    if not isinstance(item, Map):
        raise ModelError("its input must be a map")
    return item


def _spread(values: Tensor, places: Value, count: Index, blank: str) -> Value:
    """A vector with the values in their places, and else zero or `blank`. `count` is no place."""
    data = ml.plain(values)
    fill = (
        strings.default(blank).codes if isinstance(values, Strings) else ops.scalar(0, data.dtype)
    )
    table = ops.scatter(ops.broadcast_to(fill, (count + 1, 1)), places, ops.unsqueeze(data, [1]))
    return ops.reshape(ops.slice_axis(table, 0, 0, count), [count])


@operator(f"{DOMAIN}.DictVectorizer", since=1, containers=True, strings=True)
def vectorize(
    x: Item, *, int64_vocabulary: Sequence[int] = (), string_vocabulary: Strings | None = None
) -> Tensor:
    given, keys = _map(x), _one_of("vocabulary", int64_vocabulary, string_vocabulary)
    distinct, columns = np.unique(ml.numbers_of(keys), return_inverse=True)
    places = _position(given.keys, ml.like(keys, ops.constant(distinct)))
    row = _spread(given.values, places, len(distinct), "")
    return ml.like(given.values, ops.take(row, ops.constant(columns[None]), 0))


@operator(f"{DOMAIN}.CastMap", since=1, containers=True)
def cast_map(
    x: Item, *, cast_to: str = "TO_FLOAT", map_form: str = "DENSE", max_map: int = 1
) -> Tensor:
    dtypes = {"TO_FLOAT": DType.f32, "TO_INT64": DType.i64, "TO_STRING": DType.i64}
    ops.check_choice("cast_to", cast_to, dtypes)
    ops.check_choice("map_form", map_form, ("DENSE", "SPARSE"))
    keys, values = as_tensor(_map(x).keys, "the map"), _map(x).values
    ops.common_dtype([keys], INTEGERS, "CastMap")
    if isinstance(values, Strings) != (cast_to == "TO_STRING"):
        raise ModelError("casts between strings and numbers are not supported")
    row = ml.plain(values)
    if map_form == "SPARSE":
        ops.check_extents("max_map", [max_map])
        keys = ops.checked_within(keys, int(DType.i64.highest), "the map's keys")
        row = _spread(values, ops.minimum(keys, max_map), max_map, "0.f")
    return ml.like(values, ops.unsqueeze(ops.cast(row, dtypes[cast_to]), [0]))
