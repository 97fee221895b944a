"""The real classes of diffusers and transformers, with a few random weights."""

import json

import pytest
import torch

UNET = {
    "sample_size": 16, "block_out_channels": [8, 8], "layers_per_block": 1, "norm_num_groups": 2,
    "down_block_types": ["DownBlock2D"] * 2, "up_block_types": ["UpBlock2D"] * 2,
}  # fmt: skip
_LAYERS = {
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}
_VISION = {**_LAYERS, "image_size": 32, "patch_size": 8}
_NORMAL = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
_SQUARE = {"size": {"height": 32, "width": 32}}


def _clip(transformers, folder):
    letters = [chr(code) for code in range(33, 127)]
    tokens = [
        *letters,
        *(f"{letter}</w>" for letter in letters),
        "<|startoftext|>",
        "<|endoftext|>",
    ]
    vocabulary = {token: number for number, token in enumerate(tokens)}
    transformers.CLIPTokenizer(vocab=vocabulary, merges=[]).save_pretrained(folder)
    ends = {
        "bos_token_id": len(tokens) - 2,
        "eos_token_id": len(tokens) - 1,
        "pad_token_id": len(tokens) - 1,
    }
    text = {**_LAYERS, **ends, "vocab_size": len(tokens), "max_position_embeddings": 128}
    config = transformers.CLIPConfig(text_config=text, vision_config=_VISION, projection_dim=16)
    return transformers.CLIPModel(config), "CLIP", {"size": {"shortest_edge": 32}, "crop_size": 32}


def write(kind, folder):
    """Returns the folder, as text."""
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    stages = {"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [1, 1]}
    labels = dict(enumerate(["Background", "Hair", "Coat", "Arm", "Leg"]))
    match kind:
        case "clip":
            model, processor, options = _clip(transformers, folder)
        case "siglip":
            text = {**_LAYERS, "vocab_size": 8, "bos_token_id": None, "eos_token_id": None}
            config = transformers.SiglipConfig(text_config=text, vision_config=_VISION)
            model = transformers.SiglipModel(config)
            processor, options = "Siglip", _SQUARE
        case "vit":
            model = transformers.ViTForImageClassification(
                transformers.ViTConfig(**_VISION, num_labels=5)
            )
            processor, options = "ViT", _SQUARE
        case "vit-without-pooler":
            config = transformers.ViTConfig(**_VISION)
            model = transformers.ViTModel(config, add_pooling_layer=False)
            processor, options = "ViT", _SQUARE
        case "mae":
            model = transformers.ViTMAEModel(transformers.ViTMAEConfig(**_VISION))
            processor, options = "ViT", _SQUARE
        case "dinov2":
            model, processor, options = (
                transformers.Dinov2Model(transformers.Dinov2Config(**_VISION)),
                "Bit",
                {},
            )
        case "resnet":
            model = transformers.ResNetForImageClassification(
                transformers.ResNetConfig(**stages, num_labels=5)
            )
            processor, options = "ConvNext", {}
        case "segformer":
            config = transformers.SegformerConfig(
                num_encoder_blocks=2, depths=[1, 1], sr_ratios=[2, 1], hidden_sizes=[8, 16],
                patch_sizes=[3, 3], strides=[2, 2], num_attention_heads=[1, 1], mlp_ratios=[1, 1],
                decoder_hidden_size=8, id2label=labels, initializer_range=0.5,
            )  # fmt: skip
            model, processor, options = (
                transformers.SegformerForSemanticSegmentation(config),
                "Segformer",
                _SQUARE,
            )
        case "detr":
            config = transformers.DetrConfig(
                backbone_config=transformers.ResNetConfig(**stages, out_features=["stage2"]),
                d_model=16, encoder_layers=1, decoder_layers=1, encoder_ffn_dim=16,
                decoder_ffn_dim=16, num_queries=3, id2label={0: "dog", 1: "cat"},
            )  # fmt: skip
            model, processor, options = transformers.DetrForObjectDetection(config), "Detr", _SQUARE
            model.class_labels_classifier.bias.data[0] = 3  # it sees three dogs in everything
    model.save_pretrained(folder)
    settings = {"image_processor_type": f"{processor}ImageProcessor", **_NORMAL, **options}
    (folder / "preprocessor_config.json").write_text(json.dumps(settings))
    return str(folder)
