"""Pretrained models of other families than those that the kernels were tuned on.

Each is exported once, by PyTorch's TorchScript exporter, with the dimensions below left symbolic.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

#: The sizes that are timed, and odd ones that check a symbolic build and are used for the export.
PLAIN = {"batch": 1, "tokens": 128, "targets": 32, "new": 1, "past": 127, "total": 128}
ODD = {"batch": 3, "tokens": 45, "targets": 7, "new": 5, "past": 9, "total": 14}

_GPT2_CACHE = [f"{layer}.{part}" for layer in range(6) for part in ("key", "value")]


@dataclass(frozen=True)
class Recipe:
    #: Each input's shape, in which a name is a symbolic dimension.
    shapes: dict[str, tuple[int | str, ...]]
    #: Gives the pretrained model, and a function of it and the inputs that gives the outputs.
    load: Callable
    outputs: tuple[str, ...] = ("output",)

    def inputs(self, sizes, padded=False, seed=0):
        """With `padded`, each row of a mask leaves out a different number of tokens."""
        random, arrays = np.random.default_rng(seed), {}
        for name, dimensions in self.shapes.items():
            shape = tuple(sizes.get(each, each) for each in dimensions)
            if name.endswith("ids"):
                arrays[name] = random.integers(1000, 30000, shape)
            elif name.endswith("mask"):
                arrays[name] = np.ones(shape, np.int64)
                for row in range(shape[0] * padded):
                    arrays[name][row, 1 : row + 2] = 0
            else:
                arrays[name] = random.standard_normal(shape, dtype=np.float32)
        return arrays


def export(recipe, path, **sizes):
    """Writes the file, and gives the framework's first output as a function of the inputs."""
    import torch

    model, compute = recipe.load()

    class Exported(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.model = model

        def forward(self, *inputs):
            return compute(self.model, *inputs)

    module = Exported().eval().requires_grad_(False)
    axes = {
        name: {axis: size for axis, size in enumerate(shape) if isinstance(size, str)}
        for name, shape in recipe.shapes.items()
    }
    example = tuple(map(torch.from_numpy, recipe.inputs(ODD | {"batch": 2} | sizes, True).values()))
    torch.onnx.export(
        module, example, path, dynamo=False, opset_version=17, dynamic_axes=axes,
        input_names=list(recipe.shapes), output_names=list(recipe.outputs),
    )  # fmt: skip
    return lambda inputs: module(*map(torch.from_numpy, inputs.values()))[0].numpy()


def _pretrained(kind, repository):
    import transformers

    return getattr(transformers, kind).from_pretrained(repository)


def _distilbert():
    model = _pretrained("AutoModel", "distilbert/distilbert-base-uncased")
    return model, lambda model, ids, mask: model(ids, mask)[:1]


def _t5_encoder():
    model = _pretrained("T5EncoderModel", "google-t5/t5-small")
    return model, lambda model, ids, mask: model(ids, mask)[:1]


def _t5_decoder():
    def logits(model, ids, states, mask):
        given = {"encoder_outputs": (states,), "attention_mask": mask, "use_cache": False}
        return model(decoder_input_ids=ids, **given)[:1]

    return _pretrained("T5ForConditionalGeneration", "google-t5/t5-small"), logits


def _whisper_encoder():
    model = _pretrained("WhisperModel", "openai/whisper-tiny").encoder
    return model, lambda model, features: model(features)[:1]


def _whisper_decoder():
    def logits(model, ids, states):
        # Without a mask, it looks for packed sequences with an operator that has no ONNX form.
        given = {"decoder_attention_mask": ids >= 0, "use_cache": False}
        return model(decoder_input_ids=ids, encoder_outputs=(states,), **given)[:1]

    return _pretrained("WhisperForConditionalGeneration", "openai/whisper-tiny"), logits


def _detr():
    """Its weights in transformers' own ResNet, because its timm backbone needs torchvision."""
    import transformers
    from huggingface_hub import hf_hub_download
    from safetensors.torch import load_file

    repository = "facebook/detr-resnet-50"
    backbone = transformers.ResNetConfig(out_features=["stage4"])
    config = transformers.DetrConfig(backbone_config=backbone, num_labels=91)
    weights = {}
    for name, tensor in load_file(hf_hub_download(repository, "model.safetensors")).items():
        if not name.endswith("num_batches_tracked"):
            weights[_in_resnet_backbone(name)] = tensor
    model, found = transformers.DetrForObjectDetection.from_pretrained(
        None, config=config, state_dict=weights, output_loading_info=True
    )
    if found["missing_keys"] or found["unexpected_keys"]:
        raise RuntimeError(f"the weights of {repository} do not fit: {found}")
    return model, lambda model, pixels: model(pixels)[:2]


def _in_resnet_backbone(name):
    """The name that transformers' ResNet has for a weight of timm's."""
    for pattern, replacement in (
        (r"model\.(conv|bn)1\.", r"model.embedder.embedder.\1."),
        (r"model\.layer(\d)\.", lambda found: f"model.encoder.stages.{int(found[1]) - 1}.layers."),
        (r"\.(conv|bn)(\d)\.", lambda found: f".layer.{int(found[2]) - 1}.{found[1]}."),
        (r"\.downsample\.0\.", ".shortcut.conv."),
        (r"\.downsample\.1\.", ".shortcut.bn."),
        (r"\.conv\.", ".convolution."),
        (r"\.bn\.", ".normalization."),
    ):
        name = re.sub(pattern, replacement, name)
    return name


def _distilgpt2_with_cache():
    from transformers import DynamicCache

    def step(model, ids, mask, *past):
        cache = DynamicCache(zip(past[::2], past[1::2], strict=True))
        logits = model(ids, attention_mask=mask, past_key_values=cache, use_cache=True).logits
        return logits, *(part for layer in cache.layers for part in (layer.keys, layer.values))

    return _pretrained("AutoModelForCausalLM", "distilbert/distilgpt2"), step


_TEXT = {"input_ids": ("batch", "tokens"), "attention_mask": ("batch", "tokens")}
_TARGETS = {"input_ids": ("batch", "targets")}

RECIPES = {
    "distilbert": Recipe(_TEXT, _distilbert),
    "t5-encoder": Recipe(_TEXT, _t5_encoder),
    "t5-decoder": Recipe(
        _TARGETS | {"states": ("batch", "tokens", 512), "attention_mask": ("batch", "tokens")},
        _t5_decoder,
    ),
    "whisper-encoder": Recipe({"features": (1, 80, 3000)}, _whisper_encoder),
    "whisper-decoder": Recipe(_TARGETS | {"states": ("batch", 1500, 384)}, _whisper_decoder),
    "detr": Recipe({"pixels": (1, 3, 480, 640)}, _detr, ("logits", "boxes")),
    "distilgpt2-cache": Recipe(
        {"input_ids": ("batch", "new"), "attention_mask": ("batch", "total")}
        | {f"past.{name}": ("batch", 12, "past", 64) for name in _GPT2_CACHE},
        _distilgpt2_with_cache,
        ("logits", *(f"present.{name}" for name in _GPT2_CACHE)),
    ),
}
