"""The pretrained models of the benchmark: fetch them, export them to ONNX, make their inputs.

`python -m benchmarks.models` fills `build/models`. Each PyTorch model is exported by both of
PyTorch's exporters, and its own output on the same inputs is stored as the reference.
"""

import sys
from pathlib import Path

import numpy as np

from benchmarks.breadth import ODD, PLAIN, RECIPES, export

FOLDER = Path(__file__).parent.parent / "build" / "models"
#: The work of one run at batch 1 and 128 tokens, by the operators' definitions.
GIGAFLOP = {
    "resnet18": 3.6,
    "resnet50": 8.2,
    "bert-base": 22.4,
    "minilm": 2.9,
    "vit-base": 35.1,
    "distilgpt2": 21.1,
}
NAMES = (*GIGAFLOP, *RECIPES)
EXPORTERS = ("script", "dynamo")
TEXT_INPUTS = {
    "bert-base": ("input_ids", "attention_mask", "token_type_ids"),
    "minilm": ("input_ids", "attention_mask", "token_type_ids"),
    "distilgpt2": ("input_ids", "attention_mask"),
}


def path(name, exporter="script"):
    return FOLDER / f"{name}.{exporter}.onnx"


def exporters(name):
    """MiniLM is taken as published, so it has one file, as each recipe has."""
    return ("script",) if name == "minilm" or name in RECIPES else EXPORTERS


def exporter_of(name, preferred):
    return preferred if preferred in exporters(name) else exporters(name)[0]


def dimensions(file, shapes):
    """The sizes that these input shapes give to the file's symbolic dimensions, by name."""
    from treadle.frontends.onnx.files import OnnxFile

    return {
        dimension.dim_param: size
        for value in OnnxFile.open(file, file.name).proto.graph.input
        for dimension, size in zip(
            value.type.tensor_type.shape.dim, shapes[value.name], strict=True
        )
        if dimension.dim_param
    }


def inputs(name, batch=1, tokens=128, padded=False, seed=0):
    """Seeded inputs. With `padded`, each row masks out a different number of final tokens."""
    if name in RECIPES:
        return RECIPES[name].inputs(PLAIN | {"batch": batch, "tokens": tokens}, padded, seed)
    random = np.random.default_rng(seed)
    if name not in TEXT_INPUTS:
        return {"pixels": random.standard_normal((batch, 3, 224, 224), dtype=np.float32)}
    mask = np.ones((batch, tokens), np.int64)
    if padded:
        for row in range(batch):
            mask[row, tokens - (row + 1) * tokens // (batch + 2) :] = 0
    arrays = {
        "input_ids": random.integers(1000, 30000, (batch, tokens)),
        "attention_mask": mask,
        "token_type_ids": np.zeros((batch, tokens), np.int64),
    }
    return {key: arrays[key] for key in TEXT_INPUTS[name]}


def cases(name):
    """The inputs on which accuracy is checked, by case name."""
    if name in RECIPES and "input_ids" in RECIPES[name].shapes:
        return {"plain": inputs(name), "padded": RECIPES[name].inputs(ODD, padded=True)}
    if name not in TEXT_INPUTS:
        return {"plain": inputs(name)}
    return {"plain": inputs(name), "padded": inputs(name, batch=3, tokens=45, padded=True)}


def reference(name):
    """The source framework's first output for each case."""
    return dict(np.load(_reference_path(name)))


def is_prepared(name):
    return _reference_path(name).exists()


def _reference_path(name):
    return FOLDER / f"{name}.reference.npz"


def _resnet18():
    """timm's weights in a plain module, because timm itself needs torchvision."""
    from huggingface_hub import hf_hub_download
    from safetensors.torch import load_file
    from torch import nn

    class Block(nn.Module):
        def __init__(self, before, after):
            super().__init__()
            stride = after // before
            self.conv1 = nn.Conv2d(before, after, 3, stride, 1, bias=False)
            self.bn1 = nn.BatchNorm2d(after)
            self.conv2 = nn.Conv2d(after, after, 3, 1, 1, bias=False)
            self.bn2 = nn.BatchNorm2d(after)
            project = nn.Conv2d(before, after, 1, stride, bias=False), nn.BatchNorm2d(after)
            self.downsample = nn.Sequential(*project) if stride > 1 else nn.Identity()

        def forward(self, x):
            y = self.bn2(self.conv2(self.bn1(self.conv1(x)).relu()))
            return (y + self.downsample(x)).relu()

    model = nn.Sequential()
    model.add_module("conv1", nn.Conv2d(3, 64, 7, 2, 3, bias=False))
    model.add_module("bn1", nn.BatchNorm2d(64))
    model.add_module("relu", nn.ReLU())
    model.add_module("maxpool", nn.MaxPool2d(3, 2, 1))
    for index, (before, after) in enumerate([(64, 64), (64, 128), (128, 256), (256, 512)], 1):
        model.add_module(f"layer{index}", nn.Sequential(Block(before, after), Block(after, after)))
    model.add_module("pool", nn.AdaptiveAvgPool2d(1))
    model.add_module("flatten", nn.Flatten())
    model.add_module("fc", nn.Linear(512, 1000))
    model.load_state_dict(load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")))
    return model


def torch_model(name, config=None):
    """A module that takes the inputs in order and returns one tensor.

    With a configuration of transformers, it has that one's sizes, and random weights.
    """
    import torch
    import transformers

    if name == "resnet18":
        return _resnet18().eval()
    loader, repository = {
        "resnet50": (transformers.AutoModelForImageClassification, "microsoft/resnet-50"),
        "vit-base": (transformers.AutoModelForImageClassification, "google/vit-base-patch16-224"),
        "bert-base": (transformers.AutoModel, "google-bert/bert-base-uncased"),
        "distilgpt2": (transformers.AutoModelForCausalLM, "distilbert/distilgpt2"),
    }[name]
    model = loader.from_config(config) if config else loader.from_pretrained(repository)

    class FirstOutput(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.model = model
            self.model.config.use_cache = False

        def forward(self, first, second=None, third=None):
            names = TEXT_INPUTS.get(name, ("pixel_values",))
            return self.model(**dict(zip(names, (first, second, third), strict=False)))[0]

    return FirstOutput().eval()


def write_onnx(name, model, exporter, file):
    import torch

    example = inputs(name, batch=2, tokens=16, padded=True) if name in TEXT_INPUTS else inputs(name)
    arguments = tuple(map(torch.from_numpy, example.values()))
    axes = {0: "batch", 1: "tokens"} if name in TEXT_INPUTS else {}
    options = {
        "script": {"opset_version": 17, "dynamic_axes": dict.fromkeys(example, axes)},
        "dynamo": {"verbose": False, "dynamic_shapes": [axes] * len(arguments) if axes else None},
    }[exporter]
    with torch.no_grad():
        torch.onnx.export(
            model, arguments, file, dynamo=exporter == "dynamo",
            input_names=list(example), output_names=["output"], **options,
        )  # fmt: skip


def _export(name):
    import torch

    if name in RECIPES:
        run = export(RECIPES[name], path(name))
        return {case: run(arrays) for case, arrays in cases(name).items()}
    model = torch_model(name)
    for exporter in EXPORTERS:
        write_onnx(name, model, exporter, path(name, exporter))
    with torch.no_grad():
        return {
            case: model(*map(torch.from_numpy, arrays.values())).numpy()
            for case, arrays in cases(name).items()
        }


def _fetch_minilm():
    from huggingface_hub import hf_hub_download

    from benchmarks.engines import onnxruntime_session

    path("minilm").write_bytes(
        Path(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")).read_bytes()
    )
    session = onnxruntime_session(str(path("minilm")), threads=1)
    return {case: session.run(None, arrays)[0] for case, arrays in cases("minilm").items()}


def prepare(names=NAMES):
    """The reference is written last and atomically, so that it marks a finished export."""
    from treadle.data.arrays import write_arrays

    FOLDER.mkdir(parents=True, exist_ok=True)
    for name in names:
        if not is_prepared(name):
            print(f"preparing {name}", file=sys.stderr)
            outputs = _fetch_minilm() if name == "minilm" else _export(name)
            write_arrays(_reference_path(name), outputs)


if __name__ == "__main__":
    prepare(sys.argv[1:] or NAMES)
