"""Stand-ins for the HIP and CUDA libraries, which check every call and run kernels simulated.

Work is put off for as long as the vendors' documents allow, and what those forbid or leave
undefined is a complaint: freeing or unloading what work still needs, changing the source of a copy
that is under way, or using a handle that has gone or is another device's.
"""

import ctypes
import gc
import itertools
import threading
from collections import Counter
from ctypes import c_int, c_uint, c_void_p
from dataclasses import replace
from typing import NamedTuple

from tests.support.driver_library import NAME_OFFSET, build_library, signature_of
from tests.support.streams import Event, Graph, Stream
from treadle.ir.device import Span
from treadle.sim import Simulator

__all__ = ["StandIn", "build_library"]

_HANDLER = ctypes.CFUNCTYPE(c_int, ctypes.c_char_p, ctypes.POINTER(ctypes.c_long), c_int)
_DEVICE, _CONTEXT, _INVALID = 7, 0xC0DE00000000, 1
#: These need no current device.
_ANYWHERE = {"init", "count", "device", "attribute", "retain", "release", "properties", "push"}
_ANYWHERE |= {"pop", "set_device", "get_device"}
#: What each kernel takes by the stand-in's clock.
KERNEL_SECONDS = 0.25e-3


def _structure(**fields):
    return type("Structure", (ctypes.Structure,), {"_fields_": list(fields.items())})


_SIZES = c_uint * 3
CudaNode = _structure(
    func=c_void_p, gridDimX=_SIZES, blockDimX=_SIZES, sharedMemBytes=c_uint,
    kernelParams=c_void_p, extra=c_void_p,
)  # fmt: skip
HipNode = _structure(
    blockDimX=_SIZES, extra=c_void_p, func=c_void_p, gridDimX=_SIZES, kernelParams=c_void_p,
    sharedMemBytes=c_uint,
)  # fmt: skip
LaunchConfig = _structure(
    gridDimX=_SIZES, blockDimX=_SIZES, sharedMemBytes=c_uint, hStream=c_void_p, attrs=c_void_p,
    numAttrs=c_uint,
)  # fmt: skip


class _Launch(NamedTuple):
    """With a copy of its arguments."""

    function: int
    workgroups: int
    arguments: bytes


def _word(address, kind=ctypes.c_int64):
    return kind.from_address(address)


class StandIn:
    """Answers for the library at `path`. `failing` gives the status of methods that must fail."""

    def __init__(self, path, target, kernels=()):
        self.vendor, self.simulator = target.gpu.vendor, Simulator(target)
        self.calls, self.failing, self.complaints = Counter(), {}, []
        self.blocks, self.modules, self.uploaded, self.retained = {}, {}, [], 0
        #: Streams, events, graphs and page-locked memory, by their handles.
        self.made, self.callers = {}, set()
        #: One for each device, and the numbers of those that have been used.
        self.chips, self.used = [target.cpu], set()
        self.early_starts, self.clock, self.room = 0, 0, float("inf")
        self._homes, self._limits, self._defaults, self._streams = {}, {}, {}, []
        self._thread, self._lock = threading.local(), threading.RLock()
        self._handles = itertools.count(1 << 50, 16)
        self._served, self._signatures = {}, {}
        self.serve(kernels)
        self._handler = _HANDLER(self._handle)
        slot = c_void_p.in_dll(ctypes.CDLL(str(path)), "handler")
        slot.value = ctypes.cast(self._handler, c_void_p).value

    def serve(self, kernels):
        """These kernels may be loaded too. Each gets a name of its own in the simulator."""
        new = [each for each in kernels if each.code not in self._served]
        for kernel in new:
            name = f"{kernel.name}_{len(self._served)}"
            text = kernel.llvm_ir.replace(f"@{kernel.name}(", f"@{name}(")
            self._served[kernel.code] = kernel.name, replace(kernel, name=name, llvm_ir=text)
            self._signatures[name] = signature_of(kernel.code, self.vendor)
        self.simulator.load([self._served[each.code][1] for each in new])

    @property
    def current(self):
        """This thread's device, or its stack of contexts."""
        return vars(self._thread).setdefault("current", [0])

    @property
    def pending(self):
        """How much work has not been done yet."""
        return sum(len(stream.pending) for stream in self._streams)

    def stream(self, handle=None, device=0):
        """For a test that plays the caller: the stream with a handle, or a new one's handle."""
        if handle is not None:
            return self.made.get(handle) or self._default(device)
        self._streams.append(Stream(device))
        self.made[handle := next(self._handles)] = self._streams[-1]
        self.callers.add(handle)
        return handle

    def place(self, size, device=0):
        """Memory for a test that plays the caller."""
        address = self.simulator.allocate(size)
        self.blocks[address], self._homes[address] = size, device
        self.callers.add(address)
        return address

    def leaks(self):
        """What has been left behind, but for the caller's own."""
        left = (self.blocks.keys() | self.made.keys() | self.modules.keys()) - self.callers
        return [self.made.get(each, each) for each in left] + ["context"] * self.retained

    def _handle(self, name, words, count):
        name = name.decode()
        with self._lock:
            collects = gc.isenabled()
            gc.disable()  # A finalizer would call in again.
            self.calls[name] += 1
            try:
                assert name == "init" or self.calls["init"], "the driver was not initialized"
                if name not in _ANYWHERE:
                    self.used.add(self._here)
                return self.failing.get(name) or getattr(self, name)(*words[:count]) or 0
            except Exception as error:
                self.complaints.append(f"{name}: {error!r}")
                return _INVALID
            finally:
                if collects:
                    gc.enable()

    @property
    def _here(self):
        number = self.current[-1] - (0 if self.vendor == "amd" else _CONTEXT)
        assert number in range(len(self.chips)), "no device is current"
        assert self.vendor == "amd" or self.retained, "the context has been released"
        return number

    def _default(self, device):
        if device not in self._defaults:
            self._streams.append(self._defaults.setdefault(device, Stream(device)))
        return self._defaults[device]

    def _make(self, result, thing):
        self.made[handle := next(self._handles)] = thing
        _word(result).value = handle

    def _get(self, handle, kind):
        if kind is Stream and handle in ((0,) if self.vendor == "amd" else (0, 1)):
            return self._default(self._here)
        thing = self.made[handle]
        assert isinstance(thing, kind) and thing.device == self._here
        return thing

    def _end(self, handle, kind):
        self._get(handle, kind)
        del self.made[handle]

    def _is_in_use(self, thing):
        return any(thing in work.uses for stream in self._streams for work in stream.pending)

    def _block_of(self, address, size=1):
        [start] = [at for at, n in self.blocks.items() if at <= address <= at + n - size]
        assert self._homes[start] == self._here, "the memory is another device's"
        return start

    def _pinned(self, address):
        pinned = (at for at, each in self.made.items() if isinstance(each, ctypes.Array))
        return [at for at in pinned if at <= address < at + len(self.made[at])]

    # Devices

    def init(self, flags):
        assert flags == 0

    def count(self, result):
        _word(result, c_int).value = len(self.chips)

    def properties(self, record, number):
        name = f"{self.chips[number]}:sramecc+:xnack-\0".encode()
        ctypes.memset(record, 0xAA, 1472)
        ctypes.memmove(record + NAME_OFFSET, name, len(name))

    def device(self, result, ordinal):
        assert ordinal in range(len(self.chips))
        _word(result, c_int).value = _DEVICE + ordinal

    def retain(self, result, device):
        assert device - _DEVICE in range(len(self.chips))
        _word(result).value, self.retained = _CONTEXT + device - _DEVICE, self.retained + 1

    def release(self, device):
        assert device - _DEVICE in range(len(self.chips)) and self.retained
        self.retained -= 1

    def get_device(self, result):
        _word(result, c_int).value = self.current[-1]

    def set_device(self, number):
        assert number in range(len(self.chips))
        self.current[-1] = number

    def push(self, context):
        self.current.append(context)

    def pop(self, result):
        _word(result).value = self.current.pop()

    def synchronize(self):
        for stream in self._streams:
            if stream.device == self._here and stream.pending:
                stream.finish()

    # Code

    def load(self, result, image):
        # An ELF file tells its own length, and PTX ends with a zero.
        if self.vendor == "amd":
            length = _word(image + 0x28).value + 64 * _word(image + 0x3C, ctypes.c_uint16).value
        code = ctypes.string_at(image, length if self.vendor == "amd" else -1)
        _word(result).value = handle = self.calls["load"] << 40
        self.modules[handle] = self._served[code][1]
        self._homes[handle + 1] = self._here

    def function(self, result, module, name):
        assert ctypes.string_at(name).decode() == self._served[self.modules[module].code][0]
        _word(result).value = module + 1

    def set_attribute(self, function, attribute, value):
        assert function - 1 in self.modules and attribute == 8 and 0 <= value <= 227 << 10
        self._limits[function] = value

    def unload(self, module):
        assert not self._is_in_use(module + 1), "a launch still needs it"
        del self.modules[module]

    # Memory

    def allocate(self, result, size):
        assert size > 0
        if sum(self.blocks.values()) + size > self.room:
            return 2
        _word(result).value = address = self.simulator.allocate(size)
        self.blocks[address], self._homes[address] = size, self._here
        return 0

    def free(self, address):
        if self.vendor == "amd":  # HIP promises this, and CUDA only allows it.
            self.synchronize()
        assert not self._is_in_use(self._block_of(address)), "work still needs it"
        del self.blocks[address]
        self.simulator.free(address)

    def pin(self, result, size, flags):
        assert flags == 0
        memory = ctypes.create_string_buffer(size)
        _word(result).value = address = ctypes.addressof(memory)
        self.made[address] = memory

    def unpin(self, address):
        assert not self._is_in_use(address), "a copy still needs it"
        assert isinstance(self.made.pop(address), ctypes.Array)

    def upload(self, address, source, size, stream):
        self.uploaded.append(size)
        contents = ctypes.string_at(source, size)

        def move():
            assert ctypes.string_at(source, size) == contents, "the source changed in mid-copy"
            self.simulator.upload(address, source, size)

        self._get(stream, Stream).add(move, [self._block_of(address, size), *self._pinned(source)])

    def download(self, destination, address, size, stream):
        uses = [self._block_of(address, size), *self._pinned(destination)]
        self._get(stream, Stream).add(
            lambda: self.simulator.download(destination, address, size), uses
        )

    def copy(self, address, source, size, stream):
        assert abs(address - source) >= size, "the two overlap"
        uses = self._block_of(address, size), self._block_of(source, size)
        self._get(stream, Stream).add(lambda: self.simulator.copy(address, source, size), uses)

    # Streams and events

    def new_stream(self, result, flags):
        assert flags == 1, "a blocking stream would wait for the default one"
        self._streams.append(Stream(self._here))
        self._make(result, self._streams[-1])

    def end_stream(self, stream):
        self._end(stream, Stream)

    def wait(self, stream):
        self._get(stream, Stream).finish()

    def is_capturing(self, stream, result):
        _word(result, c_int).value = self._get(stream, Stream).is_capturing

    def follow(self, stream, event, flags):
        assert flags == 0
        self._get(stream, Stream).add(after=[self._get(event, Event).work])

    def new_event(self, result, flags):
        assert flags in (0, 2)
        self._make(result, Event(self._here, has_timing=not flags))

    def end_event(self, event):
        self._end(event, Event)

    def record(self, event, stream):
        event = self._get(event, Event)
        event.work = self._get(stream, Stream).add(lambda: self._stamp(event))

    def _stamp(self, event):
        event.time = self.clock

    def elapsed(self, result, *events):
        start, end = events = [self._get(each, Event) for each in events]
        assert all(each.has_timing and each.work.is_done for each in events)
        _word(result, ctypes.c_float).value = (end.time - start.time) * KERNEL_SECONDS * 1e3

    # Launches

    def launch(self, function, *rest):
        *sizes, stream, parameters, extra = rest
        self._enqueue([self._checked(function, sizes, parameters, extra)], stream)

    def launch_with(self, config, function, parameters, extra):
        config = LaunchConfig.from_address(config)
        assert config.numAttrs == 1 and _word(config.attrs, c_int * 3)[::2] == [6, 1]
        sizes = [*config.gridDimX, *config.blockDimX, config.sharedMemBytes]
        self._start_early(function)
        self._enqueue([self._checked(function, sizes, parameters, extra)], config.hStream or 0)

    def _start_early(self, function):
        assert b"griddepcontrol.wait" in self.modules[function - 1].code, "it would not wait"
        self.early_starts += 1

    def _checked(self, function, sizes, parameters, extra):
        kernel, (workgroups, *sizes, shared) = self.modules[function - 1], sizes
        threads, total, _ = self._signatures[kernel.name]
        assert self._homes.get(function, self._here) == self._here
        assert total <= 4096 and (self.vendor != "amd" or workgroups * threads < 1 << 32)
        assert 0 < workgroups < 1 << 31 and sizes == [1, 1, threads, 1, 1] and not parameters
        assert kernel.dynamic_shared <= shared <= self._limits.get(function, 48 << 10)
        first, buffer, second, size, end = _word(extra, ctypes.c_int64 * 5)
        assert (first, second, end) == (1, 2, 3 if self.vendor == "amd" else 0)
        assert _word(size).value == total
        return _Launch(function, workgroups, ctypes.string_at(buffer, total))

    def _enqueue(self, steps, stream, graph=None):
        uses, blocks = {graph}, dict(self.blocks)
        for launch in (each for each in steps if isinstance(each, _Launch)):
            kernel = self.modules[launch.function - 1]
            pointers = [True] if kernel.takes_table else [is_one for _, is_one in kernel.parameters]
            words = itertools.compress(self._words(launch), pointers)
            uses |= {launch.function, *map(self._block_of, words)}

        def run():
            for step in steps:
                self._run(step, blocks) if isinstance(step, _Launch) else self._stamp(step)

        return self._get(stream, Stream).add(run, uses, [graph and graph.last_launch])

    def _words(self, launch):
        places = self._signatures[self.modules[launch.function - 1].name][2]
        pieces = (launch.arguments[offset : offset + width] for offset, width in places)
        return [int.from_bytes(piece, "little", signed=True) for piece in pieces]

    def _run(self, launch, blocks):
        kernel, words = self.modules[launch.function - 1], self._words(launch)
        if len(words) < len(kernel.parameters):
            [table], words = words, (ctypes.c_int64 * len(kernel.parameters))()
            self.simulator.download(ctypes.addressof(words), table, ctypes.sizeof(words))
        arguments = []
        for (name, is_pointer), value in zip(kernel.parameters, words, strict=True):
            if is_pointer:
                assert value % 64 == 0
                [end] = [at + n for at, n in blocks.items() if at <= value < at + n]
            arguments.append(Span(name, value, end - value) if is_pointer else value)
        self.simulator.launch(kernel.name, launch.workgroups, arguments)
        self.clock += 1

    # Graphs

    def new_graph(self, result, flags):
        assert flags == 0
        self._make(result, Graph(self._here))

    def end_graph(self, graph):
        self._end(graph, Graph)

    def _node(self, address):
        node = (HipNode if self.vendor == "amd" else CudaNode).from_address(address)
        sizes = [*node.gridDimX, *node.blockDimX, node.sharedMemBytes]
        return self._checked(node.func, sizes, node.kernelParams, node.extra)

    def add_kernel(self, result, graph, dependencies, count, node):
        self._add_node(result, graph, dependencies, count, self._node(node))

    def add_event(self, result, graph, dependencies, count, event):
        self._add_node(result, graph, dependencies, count, self._get(event, Event))

    def _add_node(self, result, graph, dependencies, count, step):
        graph, handle = self._get(graph, Graph), next(self._handles)
        assert not graph.template and count <= 1
        if count:
            graph.before[handle] = _word(dependencies).value
            assert graph.before[handle] in graph.nodes
        graph.nodes[handle], _word(result).value = step, handle

    def add_edges(self, graph, sources, targets, data, count):
        graph, source, target = self._get(graph, Graph), _word(sources).value, _word(targets).value
        assert count == 1 and ctypes.string_at(data, 8) == b"\1\0\1\0\0\0\0\0"
        assert isinstance(graph.nodes[source], _Launch) and target not in graph.before
        self._start_early(graph.nodes[target].function)
        graph.before[target] = source

    def instantiate(self, result, graph, flags):
        graph = self._get(graph, Graph)
        assert flags == 0 and not graph.template
        self._make(result, Graph(graph.device, dict(graph.nodes), dict(graph.before), graph))

    def _executable(self, handle, changes=False):
        graph = self._get(handle, Graph)
        assert graph.template
        # HIP does not say what becomes of a launch that is under way.
        assert not (changes and self.vendor == "amd" and self._is_in_use(graph))
        return graph

    def update(self, executable, node, parameters):
        graph = self._executable(executable, changes=True)
        assert graph.template in self.made.values() and isinstance(graph.nodes[node], _Launch)
        graph.nodes[node] = self._node(parameters)

    def replay(self, executable, stream):
        graph = self._executable(executable)
        steps = list(graph.in_order())
        graph.last_launch = self._enqueue(steps, stream, graph)
        for event in (each for each in steps if isinstance(each, Event)):
            event.work = graph.last_launch

    def end_executable(self, executable):
        self._executable(executable, changes=True)
        del self.made[executable]
