"""The published DETR stores its ResNet-50 under timm's names, and is loaded without timm."""

import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.nn import functional as F

from cige_fast.metrics.objects import Detector

transformers = pytest.importorskip("transformers")
PREFIX = "model.backbone.conv_encoder.model."


def resnet50(images):
    """The last features of a ResNet-50 with random weights, and those weights by timm's names."""
    weights = {}

    def layer(x, conv, norm, width, side=1, stride=1):
        kernel = torch.randn(width, x.shape[1], side, side) / (x.shape[1] * side**2) ** 0.5
        parts = ("running_mean", "running_var", "weight", "bias")
        moments = {part: torch.rand(width) + 0.5 for part in parts}
        weights[f"{conv}.weight"] = kernel
        weights.update({f"{norm}.{part}": value for part, value in moments.items()})
        return F.batch_norm(F.conv2d(x, kernel, None, stride, side // 2), **moments)

    x = F.max_pool2d(layer(images, "conv1", "bn1", 64, 7, 2).relu(), 3, 2, 1)
    for stage, depth in enumerate((3, 4, 6, 3)):
        width = 64 * 2**stage
        for block in range(depth):
            at = f"layer{stage + 1}.{block}."
            stride = 2 if stage > 0 and block == 0 else 1
            y = layer(x, f"{at}conv1", f"{at}bn1", width).relu()
            y = layer(y, f"{at}conv2", f"{at}bn2", width, 3, stride).relu()
            y = layer(y, f"{at}conv3", f"{at}bn3", 4 * width)
            if block == 0:
                x = layer(x, f"{at}downsample.0", f"{at}downsample.1", 4 * width, 1, stride)
            x = (x + y).relu()
    return x, weights


def test_every_weight_of_the_resnet_finds_its_place(small_model, tmp_path):
    small = Path(small_model("detr"))
    images = torch.randn(1, 3, 64, 64)
    expected, backbone = resnet50(images)
    weights = load_file(small / "model.safetensors")
    weights = {name: value for name, value in weights.items() if ".backbone." not in name}
    weights["model.input_projection.weight"] = torch.randn(16, 2048, 1, 1)
    weights |= {PREFIX + name: value for name, value in backbone.items()}
    save_file(weights, tmp_path / "model.safetensors")
    config = json.loads((small / "config.json").read_text())
    config |= {"backbone": "resnet50", "use_timm_backbone": True, "backbone_config": None}
    (tmp_path / "config.json").write_text(json.dumps(config))
    (tmp_path / "preprocessor_config.json").symlink_to(small / "preprocessor_config.json")

    model = Detector(str(tmp_path), 0.5, torch.device("cpu")).model
    [resnet] = [part for part in model.modules() if isinstance(part, transformers.ResNetBackbone)]
    torch.testing.assert_close(resnet(images).feature_maps[-1], expected, rtol=1e-3, atol=1e-2)
