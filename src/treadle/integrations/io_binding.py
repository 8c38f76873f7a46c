"""`OrtValue` and `IOBinding`, by which a session's tensors stay where they are between runs."""

from __future__ import annotations

import copy
import ctypes
import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import numpy as np

from treadle.errors import InputError
from treadle.ir.dtypes import Array
from treadle.module import Module
from treadle.runtime.device_array import DeviceArray
from treadle.runtime.dlpack import from_dlpack
from treadle.runtime.drivers import Driver
from treadle.runtime.families import open_device
from treadle.targets import installed, parse_target

_CPU = "cpu"


class OrtValue:
    """A tensor on the host or on a GPU, or any other result of a run.

    ONNX Runtime calls either vendor's GPU "cuda".
    """

    def __init__(self, value: Any, declared: str = "") -> None:
        """`declared` is its type, which a list, a dict or None does not show."""
        self._value, self._declared = value, declared

    @property
    def _array(self) -> Array | DeviceArray:
        if not isinstance(self._value, np.ndarray | DeviceArray):
            raise InputError(
                f"the value is a {self._declared}, and not a tensor. "
                "Give it to a run, or take it with copy_outputs_to_cpu."
            )
        return self._value

    @staticmethod
    def ortvalue_from_numpy(array: Array, device_type: str = _CPU, device_id: int = 0) -> OrtValue:
        """On the CPU it shares the array's memory."""
        driver = _driver_for(device_type, device_id)
        return OrtValue(DeviceArray.upload(driver, array) if driver else array)

    @staticmethod
    def ortvalue_from_shape_and_type(
        shape: Sequence[int], element_type: Any, device_type: str = _CPU, device_id: int = 0
    ) -> OrtValue:
        """Of zeros. The type is NumPy's, or ONNX's number for it."""
        zeros = np.zeros(shape, _dtype(element_type))
        return OrtValue.ortvalue_from_numpy(zeros, device_type, device_id)

    @staticmethod
    def ortvalue_from_numpy_with_onnx_type(data: Array, onnx_element_type: int) -> OrtValue:
        """Shares the array's memory, whose elements have the bits of that type."""
        dtype = _dtype(int(onnx_element_type))
        if dtype.itemsize != data.itemsize:
            raise InputError(
                f"the array is {data.dtype}, which cannot hold {dtype}. Give elements of its size."
            )
        return OrtValue(data.view(dtype))

    @staticmethod
    def from_dlpack(data: Any) -> OrtValue:
        """Shares the memory of a tensor on the host."""
        return OrtValue(from_dlpack(data, "the tensor"))

    def numpy(self) -> Array:
        """The same memory on the host, and a copy from a GPU."""
        return np.asarray(self._array)

    def shape(self) -> list[int]:
        """The size of each axis."""
        return list(self._array.shape)

    def element_type(self) -> int:
        """ONNX's number for it."""
        from onnx import helper

        return int(helper.np_dtype_to_tensor_dtype(self._array.dtype))

    def data_type(self) -> str:
        """As in "tensor(float)"."""
        return type_name(self.element_type()) if self.is_tensor() else self._declared

    def device_name(self) -> str:
        """Either "cpu" or "cuda"."""
        return "cuda" if isinstance(self._value, DeviceArray) else _CPU

    def data_ptr(self) -> int:
        """The address of the first element, on its device."""
        array = self._array
        return array.address if isinstance(array, DeviceArray) else array.ctypes.data

    def is_tensor(self) -> bool:
        """As opposed to a sequence, a map or an empty optional."""
        return isinstance(self._value, np.ndarray | DeviceArray)

    def has_value(self) -> bool:
        """False for an empty optional."""
        return self._value is not None

    def is_sparse_tensor(self) -> bool:
        """Never."""
        return False

    def is_tensor_sequence(self) -> bool:
        """False for a sequence of maps."""
        return isinstance(self._value, list) and "seq(tensor" in self._declared

    def tensor_size_in_bytes(self) -> int:
        """The memory that the elements take."""
        return self._array.nbytes

    def update_inplace(self, data: Array | OrtValue) -> None:
        """Copies in a tensor of the same type and shape."""
        own, array = self._array, data.numpy() if isinstance(data, OrtValue) else data
        if (array.dtype, array.shape) != (own.dtype, own.shape):
            raise InputError(
                f"the array is {array.dtype} {list(array.shape)}, but the value is {own.dtype} "
                f"{list(own.shape)}. Give an array of the same kind."
            )
        if isinstance(own, DeviceArray):
            own.fill_from_host(array)
        else:
            own[...] = array

    def __dlpack__(self, **wishes: Any) -> Any:
        return self._array.__dlpack__(**wishes)

    def __dlpack_device__(self) -> tuple[int, int]:
        return self._array.__dlpack_device__()


class _Session(Protocol):
    module: Module

    @property
    def _types(self) -> Mapping[str, str]: ...


class IOBinding:
    """The inputs of a session's runs, and where its outputs go."""

    def __init__(self, session: _Session) -> None:
        self._module, self._types = session.module, session._types
        self._inputs: dict[str, Any] = {}
        #: The caller's tensor, or else the GPU for a new one, which is None for the host.
        self._outputs: dict[str, OrtValue | Driver | None] = {}
        self._results: list[OrtValue] = []

    def bind_cpu_input(self, name: str, arr_on_cpu: Array) -> None:
        """Each run reads the array as it is then."""
        self._inputs[name] = arr_on_cpu

    def bind_ortvalue_input(self, name: str, ortvalue: OrtValue) -> None:
        """Each run reads the value as it is then."""
        self._inputs[name] = ortvalue._value

    def bind_input(
        self,
        name: str,
        device_type: str,
        device_id: int,
        element_type: Any,
        shape: Sequence[int],
        buffer_ptr: int,
    ) -> None:
        """The memory must last as long as it is bound."""
        self._inputs[name] = _at(buffer_ptr, element_type, shape, device_type, device_id)

    def bind_ortvalue_output(self, name: str, ortvalue: OrtValue) -> None:
        """Each run writes into the value."""
        self._outputs[self._checked(name)] = ortvalue

    def bind_output(
        self,
        name: str,
        device_type: str = _CPU,
        device_id: int = 0,
        element_type: Any = None,
        shape: Sequence[int] | None = None,
        buffer_ptr: int | None = None,
    ) -> None:
        """Without a `buffer_ptr`, each run makes a new tensor on that device."""
        if buffer_ptr is None:
            self._outputs[self._checked(name)] = _driver_for(device_type, device_id)
        elif element_type is None or shape is None:
            raise InputError(f"output {name!r} has a buffer_ptr. Give its element_type and shape.")
        else:
            array = _at(buffer_ptr, element_type, shape, device_type, device_id)
            self.bind_ortvalue_output(name, OrtValue(array))

    def get_outputs(self) -> list[OrtValue]:
        """Those of the last run, in the order in which they were bound."""
        return list(self._results)

    def copy_outputs_to_cpu(self) -> list[Any]:
        """Copies of `get_outputs`, on the host."""
        return [_copied(each._value) for each in self._results]

    def clear_binding_inputs(self) -> None:
        """Forgets every input."""
        self._inputs.clear()

    def clear_binding_outputs(self) -> None:
        """Forgets every output, and the last run's results."""
        self._outputs, self._results = {}, []

    def synchronize_inputs(self) -> None:
        """Waits for the GPU, on all of its streams."""
        if device := _driver_of(self._module):
            device.synchronize()

    synchronize_outputs = synchronize_inputs

    def _run(self) -> None:
        if not self._outputs:
            raise InputError("no output is bound. Call bind_output for each that you want.")
        out = {name: x._array for name, x in self._outputs.items() if isinstance(x, OrtValue)}
        results = run_in_place(self._module, self._inputs, out)
        self._results = [
            place
            if isinstance(place, OrtValue)
            else OrtValue(_moved(results[name], place), self._types[name])
            for name, place in self._outputs.items()
        ]

    def _checked(self, name: str) -> str:
        if name not in (names := [*self._types]):
            raise InputError(f"the model has no output {name!r}. Bind one of {names}.")
        return name


def run_in_place(
    module: Module, inputs: Mapping[str, Any], out: Mapping[str, Any]
) -> dict[str, Any]:
    """Leaves the outputs on the module's device. They are complete, as ONNX Runtime's are."""
    if not (device := _driver_of(module)):
        return module.run(inputs, out or None)
    results = module.run(inputs, out or None, stream=device.api.default_stream)
    device.wait(device.api.default_stream)
    return results


def type_name(element_type: int) -> str:
    """As in "tensor(float)"."""
    from onnx import TensorProto

    return f"tensor({TensorProto.DataType.Name(element_type).lower()})"


def _driver_of(module: Module) -> Driver | None:
    device = module.target.family.has_own_memory and module.device
    return device if isinstance(device, Driver) else None


def _driver_for(device_type: str, device_id: int) -> Driver | None:
    if device_type == _CPU:
        return None
    if device_type not in ("cuda", "rocm", "gpu"):
        raise InputError(f"the device type is {device_type!r}. Use 'cpu' or 'cuda'.")
    return _gpu(device_id)


@functools.cache
def _gpu(number: int) -> Driver:
    for vendor, kind in (("nvidia", "cuda"), ("amd", "rocm")):
        if chips := installed.usable_chips(vendor):
            driver = open_device(f"{kind}:{number}", parse_target(chips[0]))
            assert isinstance(driver, Driver)
            return driver
    raise InputError("this machine has no GPU that Treadle can use. Use the device type 'cpu'.")


def _copied(value: Any) -> Any:
    if isinstance(value, list):
        return [*map(_copied, value)]
    return np.array(value) if isinstance(value, np.ndarray | DeviceArray) else copy.copy(value)


def _moved(array: Any, driver: Driver | None) -> Any:
    """Only tensors of numbers can be on a GPU."""
    if isinstance(array, list):
        return [_moved(each, driver) for each in array]
    if not isinstance(array, np.ndarray | DeviceArray) or array.dtype == object:
        return array
    if driver and isinstance(array, DeviceArray) and array.device == driver.name:
        return array
    return DeviceArray.upload(driver, np.asarray(array)) if driver else np.asarray(array)


def _at(
    address: int, element_type: Any, shape: Sequence[int], device_type: str, device_id: int
) -> Array | DeviceArray:
    dtype, shape = _dtype(element_type), tuple(map(int, shape))
    if min(shape, default=0) < 0 or (not address and 0 not in shape):
        raise InputError(f"no tensor has the shape {list(shape)} and the address {address}.")
    if driver := _driver_for(device_type, device_id):
        return DeviceArray(driver, address, dtype, shape, driver.api.default_stream, None)
    memory = (ctypes.c_char * (math.prod(shape) * dtype.itemsize)).from_address(address)
    return np.ndarray(shape, dtype, memoryview(memory))


def _dtype(element_type: Any) -> np.dtype[Any]:
    if isinstance(element_type, int):
        from onnx import helper

        element_type = helper.tensor_dtype_to_np_dtype(element_type)
    dtype: np.dtype[Any] = np.dtype(element_type)
    return dtype
