"""Files of named arrays."""

from __future__ import annotations

import io
import tokenize
import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import IO

import numpy as np

from treadle.artifact.files import saving
from treadle.errors import InputError
from treadle.frontends.onnx import impostors
from treadle.ir.dtypes import Array, DType

_REMEDY = "Give a file from numpy.savez('inputs.npz', NAME=array), numpy.save or onnx.save_tensor."
_UNKNOWN = "it is not an .npz, .npy or .pb file, or it is damaged"


def read_arrays(path: Path) -> dict[str, Array]:
    """The arrays of an `.npz`, `.npy` or `.pb` file, by their names in it, which may be empty.

    Pickles are refused, because loading one runs code.
    """
    try:
        with path.open("rb") as opened:
            file = opened if opened.seekable() else io.BytesIO(opened.read())
            head = file.read(impostors.HEAD_BYTES)
            file.seek(0)
            if head.startswith(b"PK"):
                return _read_archive(file)
            if head.startswith(np.lib.format.MAGIC_PREFIX):
                return {"": _read_array(file, "it")}
            if impostor := impostors.identify(memoryview(head)):
                raise ValueError(f"it is {impostor[0]}")
            return _read_tensor(file.read())
    except OSError as error:
        cause = error.strerror or str(error)
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError):
        cause = _UNKNOWN
    except ValueError as error:
        cause = str(error)
    raise InputError(f"cannot read {path}: {cause}", _REMEDY)


def write_arrays(path: Path, arrays: Mapping[str, Array]) -> None:
    """Writes an `.npz` file, whole or not at all. The format has no bf16, so that becomes f32."""
    with saving(path) as file, zipfile.ZipFile(file, "w") as archive:
        for name, array in arrays.items():
            stored = array.astype(np.float32) if array.dtype.name == DType.bf16.value else array
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, stored, allow_pickle=False)


def _read_archive(file: IO[bytes]) -> dict[str, Array]:
    arrays = {}
    with zipfile.ZipFile(file) as archive:
        if any(name.endswith("data.pkl") for name in archive.namelist()):
            raise ValueError("it is a file of torch.save")
        for name in archive.namelist():
            with archive.open(name) as member:
                arrays[name.removesuffix(".npy")] = _read_array(member, f"{name!r} in it")
    return arrays


def _read_array(file: IO[bytes], what: str) -> Array:
    try:
        array: Array = np.lib.format.read_array(file, allow_pickle=False)
    except (ValueError, TypeError, SyntaxError, OverflowError, tokenize.TokenError) as error:
        if "allow_pickle" in str(error):
            raise ValueError(
                f"{what} is not an array of numbers, but of objects. Save strings with .astype(str)"
            ) from error
        raise ValueError(f"{what} is not an array of numbers, or it is damaged") from error
    return array


def _read_tensor(data: bytes) -> dict[str, Array]:
    from google.protobuf.message import DecodeError
    from onnx import TensorProto, numpy_helper

    try:
        tensor = TensorProto.FromString(data)
        # That would read whichever file the tensor names.
        if tensor.data_location != TensorProto.EXTERNAL:
            return {str(tensor.name): numpy_helper.to_array(tensor)}
    except (DecodeError, LookupError, TypeError, ValueError) as error:
        raise ValueError(_UNKNOWN) from error
    raise ValueError("the tensor's data are in another file")
