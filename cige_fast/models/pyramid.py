"""A pretrained timm network as a source of feature maps at four strides."""

from collections.abc import Callable

import torch
from torch import Tensor

from cige_fast.base.extras import require
from cige_fast.models.pretrained import for_inference

STRIDES = [4, 8, 16, 32]
# From [B, 3, H, W] images in [0, 1] to a feature map at each of STRIDES.
Pyramid = Callable[[Tensor], list[Tensor]]


def load_pyramid(name: str, device: torch.device) -> Pyramid:
    """The convolutional network of that name, such as "timm/resnet18.a1_in1k"."""
    timm = require("timm", "distil")
    with torch.random.fork_rng([]):  # timm draws first weights before it loads the real ones
        network = timm.create_model(
            name.removeprefix("timm/"),
            pretrained=True,
            features_only=True,
            out_indices=(-4, -3, -2, -1),
        )
    if network.feature_info.reduction() != STRIDES:
        raise ValueError(
            f"the teacher must have features at strides {STRIDES}, but {name} has them at "
            f"{network.feature_info.reduction()}"
        )
    network = for_inference(network, device)
    mean = torch.tensor(network.pretrained_cfg["mean"], device=device).view(3, 1, 1)
    deviation = torch.tensor(network.pretrained_cfg["std"], device=device).view(3, 1, 1)
    return lambda images: network((images - mean) / deviation)
