"""The architectures of which no maker ships a file, each as a function that writes one.

The networks have their published widths, mostly fewer layers, and seeded random weights.
"""

import numpy as np

VOCABULARY = 8000
FEATURES = 20

_IMAGE = {"pixel_values": ("batch", None, "height", "width")}
_SQUARE = {"pixel_values": ("batch",)}
_TEXT = {"input_ids": ("batch", "tokens"), "attention_mask": ("batch", "tokens")}


def _network(kind, axes, *, outputs=1, call=None, adjust=None, dynamo=False, **configuration):
    """`kind` is a class of transformers, and `axes` names each input's open dimensions."""

    def write(path, example):
        import torch
        import transformers

        class Exported(torch.nn.Module):
            def __init__(self):
                super().__init__()
                made = getattr(transformers, kind)
                self.model = made(made.config_class(**configuration))

            def forward(self, *inputs):
                if call:
                    return call(self.model, *inputs)
                return self.model(**dict(zip(axes, inputs, strict=True)))[:outputs]

        torch.manual_seed(0)
        module, arguments = Exported().eval(), tuple(map(torch.from_numpy, example))
        _as_if_trained(module.requires_grad_(False), arguments)
        if adjust:
            adjust(module.model)
        named = {key: {n: x for n, x in enumerate(each) if x} for key, each in axes.items()}
        shapes = {"dynamic_shapes": (tuple(named.values()),)} if dynamo else {"dynamic_axes": named}
        torch.onnx.export(
            module, arguments, path, dynamo=dynamo, opset_version=18 if dynamo else 17,
            input_names=list(axes), external_data=False, verbose=False, **shapes,
        )  # fmt: skip

    return write


def _as_if_trained(module, arguments):
    """New networks have zero biases and fading activations, which would hide most faults."""
    import torch

    for parameter in module.parameters():
        if parameter.dim() == 1:
            parameter += 0.05 * torch.randn_like(parameter)
    norms = [each for each in module.modules() if hasattr(each, "track_running_stats")]
    for norm in norms:
        norm.momentum = 1.0
        norm.weight += 1 - norm.weight.mean()
        norm.train()
    if norms:
        module(*arguments)
    module.eval()


def _lengthen_phonemes(model):
    """Untrained, it gives most of them no frames at all."""
    model.duration_predictor.linear.bias.fill_(1.6)


def _fill_codebooks(model):
    for layer in model.quantizer.layers:
        layer.codebook.embed.normal_()


def _decode(model, codes):
    return model.decoder(sum(x.decode(codes[n]) for n, x in enumerate(model.quantizer.layers)))


convnext = _network(
    "ConvNextForImageClassification", _IMAGE, depths=[2, 2, 3, 2], layer_scale_init_value=0.5,
    num_labels=1000,
)  # fmt: skip
efficientnet = _network(
    "EfficientNetForImageClassification", _IMAGE, width_coefficient=1.0, depth_coefficient=1.0,
    hidden_dim=1280, num_labels=1000,
)  # fmt: skip
swin = _network("SwinForImageClassification", _SQUARE, depths=[2, 2, 2, 2], num_labels=1000)
mobilevit = _network("MobileViTForImageClassification", _SQUARE, num_labels=1000)
segformer = _network("SegformerForSemanticSegmentation", _IMAGE, num_labels=150)
depth_anything = _network(
    "DepthAnythingForDepthEstimation", _SQUARE,
    depth_estimation_type="metric", initializer_range=0.04,
    backbone_config={
        "model_type": "dinov2", "hidden_size": 384, "num_attention_heads": 6, "image_size": 518,
        "num_hidden_layers": 4, "out_indices": [1, 2, 3, 4], "reshape_hidden_states": False,
    },
    call=lambda model, pixels: model(pixels).predicted_depth,
)  # fmt: skip
clip = _network(
    "CLIPModel", _TEXT | {"pixel_values": ("pictures",)}, outputs=4,
    text_config={"num_hidden_layers": 2, "vocab_size": VOCABULARY, "eos_token_id": 2},
    vision_config={"num_hidden_layers": 2},
)  # fmt: skip
rt_detr = _network(
    "RTDetrForObjectDetection", _SQUARE, outputs=2, decoder_layers=2, num_queries=100,
    num_labels=80, encoder_in_channels=[128, 256, 512], hidden_expansion=0.5,
    freeze_backbone_batch_norms=False,
    backbone_config={
        "model_type": "rt_detr_resnet", "layer_type": "basic", "depths": [1, 1, 1, 1],
        "hidden_sizes": [64, 128, 256, 512], "out_indices": [2, 3, 4],
    },
)  # fmt: skip
wav2vec2 = _network("Wav2Vec2ForCTC", {"input_values": ("batch", "samples")}, num_hidden_layers=2)
fastspeech2 = _network(
    "FastSpeech2ConformerModel", {"input_ids": (None, "phonemes")}, adjust=_lengthen_phonemes,
    call=lambda model, ids: model(ids, return_dict=True).spectrogram,
    encoder_layers=1, decoder_layers=1,
)  # fmt: skip
hifi_gan = _network(
    "SpeechT5HifiGan", {"spectrogram": ("batch", "frames")}, initializer_range=0.03,
    call=lambda model, spectrogram: model(spectrogram),
)  # fmt: skip
encodec = _network(
    "EncodecModel", {"codes": (None, "batch", "frames")}, target_bandwidths=[6.0],
    call=_decode, adjust=_fill_codebooks,
)  # fmt: skip
deberta = _network(
    "DebertaV2Model", _TEXT, hidden_size=768, num_attention_heads=12, intermediate_size=3072,
    num_hidden_layers=2, vocab_size=VOCABULARY, relative_attention=True, position_buckets=256,
    pos_att_type=["p2c", "c2p"], share_att_key=True, norm_rel_ebd="layer_norm",
    position_biased_input=False,
)  # fmt: skip
modernbert = _network(
    "ModernBertModel", _TEXT, dynamo=True, num_hidden_layers=3, vocab_size=VOCABULARY,
    pad_token_id=0,
)  # fmt: skip


def _fitted(estimator, classes=0):
    random = np.random.default_rng(0)
    x = random.standard_normal((2000, FEATURES), dtype=np.float32)
    y = np.sin(2 * x[:, 0]) + x[:, 1] * x[:, 2] + x @ random.normal(0, 0.3, FEATURES)
    edges = np.quantile(y, np.linspace(0, 1, classes + 1)[1:-1])
    return estimator.fit(x, np.digitize(y, edges) if classes else y)


def _boosted(converter, estimator, path):
    import onnxmltools
    from onnxmltools.convert.common.data_types import FloatTensorType

    types = [("features", FloatTensorType([None, FEATURES]))]
    model = getattr(onnxmltools, converter)(estimator, initial_types=types)
    path.write_bytes(model.SerializeToString())


def random_forest(path, example):
    from skl2onnx import to_onnx
    from sklearn.ensemble import RandomForestClassifier
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler

    forest = RandomForestClassifier(100, max_depth=10, random_state=0)
    model = _fitted(make_pipeline(StandardScaler(), forest), classes=3)
    path.write_bytes(to_onnx(model, example[0]).SerializeToString())


def xgboost(path, example):
    from xgboost import XGBClassifier

    _boosted("convert_xgboost", _fitted(XGBClassifier(n_jobs=1), classes=2), path)


def lightgbm(path, example):
    from lightgbm import LGBMRegressor

    _boosted("convert_lightgbm", _fitted(LGBMRegressor(n_jobs=1, verbose=-1)), path)
