"""A compiled model, as users hold it."""

from __future__ import annotations

import os
import pickle
import re
import threading
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cache, partial
from typing import TYPE_CHECKING, Any, SupportsIndex, cast

import numpy as np

from treadle.artifact import Artifact, formula
from treadle.artifact.files import StrPath
from treadle.errors import InputError
from treadle.frozen import frozen
from treadle.ir import abi
from treadle.ir.device import Device
from treadle.ir.dtypes import Array
from treadle.ir.program import FunctionInfo, TensorInfo
from treadle.runtime import Arguments, Destinations, Signature
from treadle.runtime.conversion import Converter, Strangers, described
from treadle.runtime.device_array import DeviceArray
from treadle.runtime.families import LAUNCHERS, Loaded, check_device, is_simulator
from treadle.runtime.state import State
from treadle.runtime.stream_executable import StreamExecutable
from treadle.runtime.timing import Timing, sample, seconds_of
from treadle.targets import Target, host

if TYPE_CHECKING:
    from treadle.export import Export
    from treadle.runtime.borrowing import Borrower
    from treadle.runtime.device_executable import DeviceExecutable
    from treadle.runtime.drivers import Driver
    from treadle.runtime.executable import Executable
    from treadle.sim import VectorEngine

__all__ = [
    "OTHER_FORMAT",
    "KernelProfile",
    "Module",
    "State",
    "Timing",
    "load",
    "module_of",
    "resolve_threads",
]

#: The endings of objects, libraries and code, which other tools would take at their word.
OTHER_FORMAT = re.compile(
    r"\.(o|obj|a|lib|so(\.\d+)*|dll|dylib|tar|ll|bc|s|asm|c|cc|cpp|h|cu|ptx|cubin|hsaco"
    r"|onnx|gguf|safetensors)$",
    re.IGNORECASE,
)


@frozen
class KernelProfile:
    """What one launch of a kernel took in a run. A launch in a loop counts every pass."""

    kernel: str
    #: The model's nodes that the kernel computes.
    sources: tuple[str, ...]
    seconds: float
    #: Floating-point operations by the operators' definitions, where they are known.
    flops: int | None


class Module:
    """A compiled model, or named functions. Several threads may run it at once.

    It pickles as its artifact, so it can be sent to another process or machine.
    """

    def __init__(
        self, artifact: Artifact, threads: int | None = None, device: str | None = None
    ) -> None:
        check_device(device, artifact.manifest.target)
        self._artifact, self._device = artifact, device
        self._loading = threading.Lock()
        self._asked_threads = threads
        self._threads = resolve_threads(threads, artifact.manifest.target)
        self._signature = Signature(artifact.manifest.inputs, self.target.family.reads_unaligned)
        self._executable: Loaded | None = None
        self._is_model = bool(artifact.manifest.entry)
        self._has_state = bool(artifact.manifest.state)
        interface = artifact.manifest.interface
        self._converter = Converter(interface) if interface else None

    @property
    def inputs(self) -> tuple[TensorInfo, ...]:
        """The name, dtype and shape of each input. An open dimension is a string."""
        return self._artifact.manifest.inputs

    @property
    def outputs(self) -> tuple[TensorInfo, ...]:
        """The name, dtype and shape of each output, in the model's order."""
        return self._artifact.manifest.outputs

    @property
    def state_tensors(self) -> tuple[TensorInfo, ...]:
        """The name, dtype and shape of each tensor that the model keeps between calls."""
        return self._artifact.manifest.state

    @property
    def target(self) -> Target:
        """The machine that the code was built for."""
        return self._artifact.manifest.target

    @property
    def threads(self) -> int:
        """The most threads that one run uses, counting the caller's."""
        return self._threads

    @property
    def device(self) -> Device | VectorEngine | None:
        """The GPU or the simulator that runs the model, which is loaded onto it. None on a CPU."""
        return self._loaded().device

    def state(self, **sizes: int) -> State:
        """A new state of zeros, for `run`. Each of its open dimensions is given by name."""
        if not self.state_tensors:
            raise InputError("this module keeps no state between calls. Use run() without one.")
        return State(self.state_tensors, sizes, self._gpu())

    def run(
        self,
        inputs: Mapping[str, Any],
        out: Mapping[str, Any] | None = None,
        state: State | None = None,
        stream: Any = None,
    ) -> dict[str, Any]:
        """Gives the outputs, by name and in the model's order. The inputs are only read.

        Both dicts take NumPy arrays and DLPack tensors. An output that `out` names is copied into
        that array, once the run has succeeded. The others are new arrays. A model that has state
        takes one from `Module.state`, and updates it.

        With a tensor on the module's GPU, or a `stream`, the work goes on that stream and each new
        output is a `DeviceArray`. The default is the current stream of the tensor's library.
        """
        executable = (self._is_model and self._executable) or self._model()
        if out is not None and self._has_state:
            # Its shapes are checked after the run, too late to leave the state as it was.
            raise InputError("a run with a state cannot take out. Copy the outputs afterwards.")
        if stream is not None or type(executable) is StreamExecutable:
            return self._run_on_stream(inputs, out, state, stream)
        if state is not None or self._has_state:
            arrays, dimensions = self._signature.bind(inputs)
            with self._holding(state, dimensions) as words:
                return executable.run(arrays, None, words)
        if out is None:
            return executable.run(self._signature.bind(inputs)[0])
        destinations = Destinations(self.outputs, out)
        return destinations.fill(executable.run(self._signature.bind(inputs)[0]))

    def to_device(self, array: Any) -> DeviceArray:
        """A copy of an array on the module's GPU."""
        return DeviceArray.upload(self._streamed("to_device").device, np.asarray(array))

    def profile(
        self, inputs: Mapping[str, Any], repeat: int = 10, state: State | None = None
    ) -> list[KernelProfile]:
        """Each launch that ran, in the program's order, averaged over `repeat` warm runs.

        Each of those runs updates the `state`.
        """
        repeat = _count("repeat", repeat)
        executable, sites = self._model(), self._artifact.manifest.sites
        run: Callable[..., object] = executable.run
        if on_device := isinstance(executable, StreamExecutable):
            borrower = _borrower(executable.device, None)
            inputs = borrower.borrow_all(inputs, "input {!r}")
            run = partial(executable.run, stream=borrower.stream, waits=True)
        arrays, dimensions = self._signature.bind(inputs, on_device)
        totals = np.zeros((len(sites), 2), np.int64)
        with self._holding(state, dimensions) as words:
            sizes = self._artifact.manifest.all_sizes(dimensions | (state.sizes if state else {}))
            run(arrays, None, words)
            for _ in range(repeat):
                run(arrays, totals, words)
        return self._profile_of(totals, repeat, sizes)

    def profile_call(self, name: str, *arguments: Any, repeat: int = 10) -> list[KernelProfile]:
        """As `profile`, for a named function. Its serial host code is in no launch."""
        checked, repeat = self._arguments(self._function(name), arguments), _count("repeat", repeat)
        totals = np.zeros((len(self._artifact.manifest.sites), 2), np.int64)
        for profile in (None, *[totals] * repeat):
            self._of_functions().call(checked, profile)
        return self._profile_of(totals, repeat, {})

    def _profile_of(
        self, totals: Array, repeat: int, sizes: Mapping[str, int]
    ) -> list[KernelProfile]:
        sites = self._artifact.manifest.sites
        return [
            KernelProfile(
                site.kernel,
                site.sources,
                nanoseconds / repeat / 1e9,
                None
                if site.flops is None
                else formula.evaluate(site.flops, sizes) * launches // repeat,
            )
            for site, (nanoseconds, launches) in zip(sites, totals.tolist(), strict=True)
            if launches
        ]

    @property
    def functions(self) -> tuple[str, ...]:
        """The names that `call` takes."""
        return tuple(each.name for each in self._artifact.manifest.functions)

    @property
    def entry_name(self) -> str:
        """The function that calling the module itself runs: the first."""
        return next(iter(self.functions), "")

    def call(self, name: str, *arguments: Any) -> Any:
        """Runs a function in place on NumPy arrays, DLPack tensors and numbers.

        Gives its scalar result, a tuple of several, or None.
        """
        checked = self._arguments(self._function(name), arguments)
        results = self._of_functions().call(checked)
        return tuple(results) if len(results) > 1 else next(iter(results), None)

    def __getitem__(self, name: str) -> Callable[..., Any]:
        return partial(self.call, self._function(name).name)

    def __call__(self, *arguments: Any) -> Any:
        return self.call(self.entry_name, *arguments)

    def time_evaluator(
        self,
        func_name: str,
        dev: object = None,
        number: int = 10,
        repeat: int = 1,
        min_repeat_ms: float = 0,
    ) -> Callable[..., Timing]:
        """Gives a function that takes the same arguments and times the call, after a warm one.

        A repeat makes `number` calls at a time, for at least `min_repeat_ms`. `dev` is unused.
        On a GPU, the arrays are copied once, outside the time. The simulator makes one call in all.
        """
        function = self._function(func_name)
        number, repeat = _count("number", number), _count("repeat", repeat)

        def evaluate(*given: Any) -> Timing:
            arguments = self._arguments(function, given)
            with self._of_functions().repeatable(arguments) as call:
                if is_simulator(self._device):
                    return Timing.of([seconds_of(call)] * repeat)
                call()
                batch = partial(seconds_of, call, number)
                repeats = [sample(batch, 1, min_repeat_ms / 1000) for _ in range(repeat)]
            return Timing.of([sum(batches) / len(batches) for batches in repeats])

        return evaluate

    def save(self, path: StrPath) -> None:
        """Writes an artifact for `treadle.load`, or of named functions, an object file (.o)."""
        if self.functions and os.fsdecode(_path(path)).endswith(".o"):
            from treadle.export.library import export_object

            return export_object(self._artifact, path)
        if found := OTHER_FORMAT.search(os.fsdecode(_path(path))):
            raise InputError(
                f"cannot save as {os.fspath(path)!r}: save writes a Treadle artifact, not a "
                f"{found[0]} file. End the name in .trd. For a C library, use export_library."
            )
        self._artifact.save(path)

    def export_library(
        self, path: StrPath, cross_compiler: str | None = None, *, context: int | None = None
    ) -> Export:
        """Writes `libmodel.so` or `libmodel.a`, and beside it a C header and an example.

        `cross_compiler` names a C compiler to link with. If no linker is found for a `.so`, this
        writes the `.a`, and warns with the command that links it. Given its `context`, a language
        model also gets calls for sequences of token ids.
        """
        from treadle.export import export_library  # Running a model needs no code generator.

        export = export_library(self._artifact, _path(path), cross_compiler, context)
        if export.link_command:
            warnings.warn(export.advice, stacklevel=2)
        return export

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Any, ...]:
        # From protocol 5 on, the artifact's bytes are sent without a copy of them here.
        contents = self._artifact.contents()
        data = pickle.PickleBuffer(contents) if int(protocol) >= 5 else bytes(contents)
        return _unpickle, (data, self._asked_threads, self._device)

    def __repr__(self) -> str:
        if self.functions:
            return f"<treadle.Module with {', '.join(self.functions)} for {self.target.name!r}>"
        inputs, outputs = ([info.name for info in side] for side in (self.inputs, self.outputs))
        return f"<treadle.Module {inputs} -> {outputs} for {self.target.name!r}>"

    def _run_converted(
        self,
        inputs: Mapping[str, Any],
        out: Mapping[str, Any] | None = None,
        state: State | None = None,
        stream: Any = None,
    ) -> dict[str, Any]:
        converter = self._converter
        strangers: Strangers = {}
        assert converter
        if out is not None:
            converter.check_destinations(out)
        if converter.converts_inputs:
            inputs = converter.split(inputs, strangers)
        return converter.join(Module.run(self, inputs, out, state, stream), strangers)

    def _run_on_stream(
        self,
        inputs: Mapping[str, Any],
        out: Mapping[str, Any] | None,
        state: State | None,
        stream: Any,
    ) -> dict[str, Any]:
        executable = self._streamed("a stream")
        borrower = _borrower(executable.device, stream)
        arrays, dimensions = self._signature.bind(borrower.borrow_all(inputs, "input {!r}"), True)
        if out is not None:
            borrowed = borrower.borrow_all(out, "out[{!r}]", writes=True)
            destinations = Destinations(self.outputs, borrowed, on_device=True)
        with self._holding(state, dimensions) as words:
            results = executable.run(arrays, None, words, borrower.stream, borrower.must_wait)
        if out is None:
            return results
        own = {name: each for name, each in out.items() if each is not borrowed[name]}
        return destinations.fill(results, borrower.must_wait) | own

    def _streamed(self, what: str) -> StreamExecutable:
        if isinstance(executable := self._model(), StreamExecutable):
            return executable
        raise InputError(
            f"{what} needs a model that this Treadle compiled for a real GPU, but this one is for "
            f"{self.target.name!r} on the device {self._device!r}. Compile it for 'cuda' or 'rocm'."
        )

    def _holding(
        self, state: State | None, dimensions: Mapping[str, int]
    ) -> AbstractContextManager[Sequence[int]]:
        if isinstance(state, State):
            return state.held(self.state_tensors, self._gpu(), dimensions)
        if state is not None:
            raise InputError(f"state must come from Module.state, not be a {type(state).__name__}.")
        if self._has_state:
            raise InputError(
                "this model keeps state between calls, and was given none. "
                "Make one with Module.state, and pass it as state."
            )
        return nullcontext(())

    def _gpu(self) -> Device | None:
        """The device that has the model's tensors, if the host's memory does not."""
        return cast(Device, self.device) if self.target.family.has_own_memory else None

    def _arguments(
        self, function: FunctionInfo[formula.Formula], given: Sequence[Any]
    ) -> Arguments:
        from treadle.runtime.ndarray import NDArray  # A model loads sooner without it.

        held = [each.device for each in given if isinstance(each, NDArray)]
        if held and held[0].kind != "cpu" and not (self._device or self._executable):
            check_device(held[0].kind, self.target)
            self._device = held[0].name
        given = [each.contents if isinstance(each, NDArray) else each for each in given]
        if self.target.family.has_own_memory and not is_simulator(self._device):
            driver = cast("Driver", self.device)
            borrower = _borrower(driver, driver.api.default_stream)
            what = f"cannot call {function.name}: argument"
            given = [borrower.outline(x, f"{what} {n}") for n, x in enumerate(given, 1)]
        return Arguments(function, given)

    def _function(self, name: str) -> FunctionInfo[formula.Formula]:
        for function in self._artifact.manifest.functions:
            if function.name == name:
                return function
        if not self.functions:
            raise InputError("this module is a model, and has no named functions. Use run().")
        raise InputError(
            f"the module has no function {name!r}. It has {', '.join(self.functions)}."
        )

    def _model(self) -> Loaded:
        if not self._is_model and not self.functions:
            raise InputError("this module is loop IR with no entry, and cannot be run.")
        if not self._is_model:
            raise InputError(f"this module is not a model. Use call({self.entry_name!r}, ...).")
        return self._loaded()

    def _of_functions(self) -> Executable | DeviceExecutable:
        executable = self._loaded()
        assert not isinstance(executable, StreamExecutable)
        return executable

    def _loaded(self) -> Loaded:
        """Loading waits for the first run, so that a module for another machine can be saved."""
        if self._executable is None:
            family = self.target.family
            # So that the weights are uploaded once. Elsewhere, a fork could leave the lock held.
            with self._loading if family.has_own_memory else nullcontext():
                load = LAUNCHERS[family].load
                self._executable = self._executable or load(
                    self._artifact, self._device, self._threads
                )
        return self._executable


class _ConvertingModule(Module):
    """Takes and gives what the compiled tensors stand for."""

    _converter: Converter

    @property
    def inputs(self) -> tuple[TensorInfo, ...]:
        return described(self._converter.interface.inputs, super().inputs)

    @property
    def outputs(self) -> tuple[TensorInfo, ...]:
        return described(self._converter.interface.outputs, super().outputs)

    run = Module._run_converted

    def profile(
        self, inputs: Mapping[str, Any], repeat: int = 10, state: State | None = None
    ) -> list[KernelProfile]:
        return super().profile(self._converter.split(inputs, {}), repeat, state)


def module_of(artifact: Artifact, threads: int | None = None, device: str | None = None) -> Module:
    """For users. `Module` itself has only the tensors of the compiled code."""
    return (_ConvertingModule if artifact.manifest.interface else Module)(artifact, threads, device)


def load(path: StrPath, device: str | None = None, threads: int | None = None) -> Module:
    """Opens a saved module. It holds native code: trust it as you would a shared library."""
    check_device(device)
    module = module_of(Artifact.open(_path(path)), threads, device)
    module._loaded()
    return module


def _unpickle(contents: bytes | memoryview, threads: int | None, device: str | None) -> Module:
    """Pickles hold this function's name and arguments, so those must stay as they are."""
    return module_of(Artifact.from_bytes(contents, "the pickled module"), threads, device)


def resolve_threads(threads: int | None, target: Target) -> int:
    """By default, the target's cores, or as many as this process's affinity and quota allow."""
    if threads is None:
        return target.cores or min(host.default_threads(), abi.MAX_THREADS)
    if _count("threads", threads) > abi.MAX_THREADS:
        raise InputError(f"threads must be at most {abi.MAX_THREADS}, not {threads}.")
    return int(threads)


def _borrower(driver: Driver, stream: Any) -> Borrower:
    return _borrower_class()(driver, stream)


@cache
def _borrower_class() -> type[Borrower]:
    from treadle.runtime.borrowing import Borrower  # A model for a CPU loads sooner without it.

    return Borrower


def _count(name: str, value: object) -> int:
    if isinstance(value, bool) or not isinstance(value, int | np.integer) or value < 1:
        raise InputError(f"{name} must be a whole number of at least 1, not {value!r}.")
    return int(value)


def _path(path: object) -> StrPath:
    if not isinstance(path, str | os.PathLike):
        raise InputError(f"a path must be a str or a Path, not {type(path).__name__}.")
    return path
