"""The engines under test, each set up for its best latency.

An engine's library is imported only when it starts, so that each process holds just one.
"""

import os
from dataclasses import dataclass, field

TREADLE = "Treadle"
ONNX_RUNTIME = "ONNX Runtime"
OPENVINO = "OpenVINO"
PEERS = (ONNX_RUNTIME, OPENVINO)

#: What `start` imports, for measurements that leave the import out.
LIBRARIES = {
    TREADLE: ("treadle.module",),
    ONNX_RUNTIME: ("onnxruntime",),
    OPENVINO: ("openvino",),
}

# ONNX Runtime reads this when it is imported.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"


@dataclass(frozen=True)
class Setup:
    engine: str
    #: An ONNX file, or for Treadle also a saved artifact.
    path: str
    threads: int
    #: The shapes to fix, by input. With none, the model keeps its symbolic dimensions.
    shapes: dict[str, tuple[int, ...]] = field(default_factory=dict)
    #: The same by the name of each dimension, which is how ONNX Runtime takes them.
    dimensions: dict[str, int] = field(default_factory=dict)
    precision: str = "f32"
    #: Treadle's target, and the format to which it converts the weights.
    target: str = "cpu"
    weights: str | None = None


def start(setup):
    """A function from the inputs, by name, to the model's first output."""
    return {TREADLE: _treadle, ONNX_RUNTIME: _onnxruntime, OPENVINO: _openvino}[setup.engine](setup)


def treadle_module(setup):
    import treadle

    if setup.path.endswith(".trd"):
        return treadle.load(setup.path, threads=setup.threads)
    return treadle.compile(
        setup.path,
        setup.target,
        input_shapes=setup.shapes or None,
        threads=setup.threads,
        precision=setup.precision,
        weights=setup.weights,
    )


def onnxruntime_session(model, threads, dimensions=None):
    """`model` is a path, or the bytes of a file."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_ALL
    options.log_severity_level = 3
    for name, size in (dimensions or {}).items():
        options.add_free_dimension_override_by_name(name, size)
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])


def _treadle(setup):
    module = treadle_module(setup)
    return lambda inputs: next(iter(module.run(inputs).values()))


def _onnxruntime(setup):
    session = onnxruntime_session(setup.path, setup.threads, setup.dimensions)
    return lambda inputs: session.run(None, inputs)[0]


def openvino_model(setup):
    import openvino

    core = openvino.Core()
    model = core.read_model(setup.path)
    if setup.shapes:
        model.reshape({name: list(shape) for name, shape in setup.shapes.items()})
    settings = {
        # Left alone, it computes in bf16 where the processor can.
        "INFERENCE_PRECISION_HINT": setup.precision,
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_NUM_THREADS": setup.threads,
    }
    compiled = core.compile_model(model, "CPU", settings)
    if compiled.get_property("INFERENCE_NUM_THREADS") < setup.threads:
        # In latency mode it takes one thread of each core, and the others may use both.
        compiled = core.compile_model(model, "CPU", settings | {"ENABLE_HYPER_THREADING": True})
    return compiled


def _openvino(setup):
    request = openvino_model(setup).create_infer_request()
    return lambda inputs: request.infer(inputs, share_inputs=True, share_outputs=True)[0]
