"""What the speed benchmark races, and the lead that each race is meant to show."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

import treadle
from benchmarks import engines, models
from benchmarks.engines import ONNX_RUNTIME, OPENVINO, PEERS


@dataclass(frozen=True)
class Case:
    #: The model, as each exporter wrote it.
    files: dict[str, Path]
    inputs: dict[str, np.ndarray]
    #: The f32 model's first output, by its framework or else by ONNX Runtime.
    expected: np.ndarray


@dataclass(frozen=True)
class Workload:
    name: str
    #: The speedup over the faster peer that counts as a pass.
    target: float
    prepare: Callable[[], Case]
    #: The pretrained model that must have been exported first.
    model: str | None = None
    precision: str = "f32"
    #: Treadle is not told the shapes, though the peers are.
    is_symbolic: bool = False
    #: The work of a run, if arithmetic limits it. If memory does, what it must read.
    gigaflop: float | None = None
    gigabytes: float | None = None
    peers: tuple[str, ...] = PEERS


def f32_samples(name, count):
    """Seeded inputs for a pretrained model, each with ONNX Runtime's first output."""
    session = engines.onnxruntime_session(str(models.path(name)), threads=2)
    samples = [models.inputs(name, seed=seed) for seed in range(count)]
    return [(inputs, session.run(None, inputs)[0]) for inputs in samples]


def pretrained_case(name):
    files = {exporter: models.path(name, exporter) for exporter in models.exporters(name)}
    return Case(files, models.inputs(name), models.reference(name)["plain"])


def _by_onnx_runtime(path, inputs):
    return Case({"": path}, inputs, engines.onnxruntime_session(str(path), 1).run(None, inputs)[0])


def once(path, write):
    """Makes a file unless it is there. It gets its name only when it is whole."""
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        unfinished = path.with_suffix(".part.onnx")
        write(unfinished)
        unfinished.rename(path)
    return path


def _zoo(name, size=224):
    def write(path):
        model = treadle.zoo.model(name)
        for dimension in model.graph.input[0].type.tensor_type.shape.dim[2:]:
            dimension.dim_value = size
        path.write_bytes(model.SerializeToString())

    pixels = np.random.default_rng(0).standard_normal((1, 3, size, size), dtype=np.float32)
    return _by_onnx_runtime(once(models.path(name, f"zoo{size}"), write), {"data": pixels})


def _minilm(batch, tokens):
    return _by_onnx_runtime(models.path("minilm"), models.inputs("minilm", batch, tokens))


def _published_int8_minilm():
    from huggingface_hub import hf_hub_download

    def write(path):
        fetched = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model_quantized.onnx")
        path.write_bytes(Path(fetched).read_bytes())

    original = pretrained_case("minilm")
    return Case(
        {"": once(models.path("minilm", "int8"), write)}, original.inputs, original.expected
    )


def _qdq_resnet50():
    """Quantized by ONNX Runtime's tool, with the settings that it recommends for x86."""
    from onnxruntime import quantization

    original = pretrained_case("resnet50")

    class Samples(quantization.CalibrationDataReader):
        batches = (models.inputs("resnet50", seed=seed) for seed in range(100, 108))

        def get_next(self):
            return next(self.batches, None)

    def write(path):
        quantization.quantize_static(
            original.files["script"],
            path,
            Samples(),
            per_channel=True,
            activation_type=quantization.QuantType.QUInt8,
        )

    path = once(models.path("resnet50", "qdq"), write)
    return Case({"": path}, original.inputs, original.expected)


def _pretrained(name, target, precision="f32"):
    title = name if precision == "f32" else f"{name}-{precision}"
    gigaflop = models.GIGAFLOP[name] if precision == "f32" else None
    # ONNX Runtime has no bf16 for an f32 model on x86.
    peers = (OPENVINO,) if precision == "bf16" else PEERS
    prepare = partial(pretrained_case, name)
    return Workload(title, target, prepare, name, precision, gigaflop=gigaflop, peers=peers)


def _recipe(name, target, **settings):
    return Workload(name, target, partial(pretrained_case, name), name, **settings)


_WORKLOADS = (
    _pretrained("resnet18", 1.4),
    _pretrained("resnet50", 1.15),
    _pretrained("bert-base", 1.05),
    _pretrained("minilm", 1.0),
    _pretrained("vit-base", 1.05),
    _pretrained("distilgpt2", 1.05),
    Workload("zoo:vgg16", 1.6, partial(_zoo, "vgg16")),
    Workload("zoo:resnet50v2", 1.15, partial(_zoo, "resnet50v2")),
    Workload("zoo:mobilenetv2", 1.3, partial(_zoo, "mobilenetv2")),
    *(
        Workload(f"zoo:{name}", 1.2, partial(_zoo, name))
        for name in ("densenet121", "squeezenet1.1")
    ),
    *(
        Workload(f"minilm-{b}x{tokens}", 1.15, partial(_minilm, b, tokens), "minilm", "f32", True)
        for b, tokens in ((1, 16), (1, 128), (1, 512), (16, 128))
    ),
    _pretrained("resnet50", 1.05, "bf16"),
    _pretrained("bert-base", 1.05, "bf16"),
    Workload("minilm-int8", 1.1, _published_int8_minilm, "minilm", "int8"),
    Workload("resnet50-int8", 1.1, _qdq_resnet50, "resnet50", "int8"),
    # These show that the lead does not depend on the models and sizes above.
    Workload("zoo:mobilenet", 1.3, partial(_zoo, "mobilenet")),
    Workload("zoo:resnet18@160", 1.0, partial(_zoo, "resnet18", 160)),
    Workload("zoo:resnet50@300", 1.0, partial(_zoo, "resnet50", 300)),
    *(
        _recipe(name, 0.9, peers=(ONNX_RUNTIME,))
        for name in (
            "distilbert",
            "t5-encoder",
            "t5-decoder",
            "whisper-encoder",
            "whisper-decoder",
            "detr",
        )
    ),
    # One token, after 127 that are in the cache. It reads that, and 81 million weights of matmuls.
    _recipe("distilgpt2-cache", 1.0, is_symbolic=True, gigabytes=0.329),
)
WORKLOADS = {workload.name: workload for workload in _WORKLOADS}
