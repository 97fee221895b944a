"""The image metrics that a user might pick in place of CIGE, each set up to run at its best.

`lpips` and `DISTS-pytorch` import torchvision, which must be the build that goes with your torch.
They are imported only when their peer is made.
"""

from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import safetensors.torch
import torch
from torch import Tensor, nn
from torch.nn import functional as F

DINO = "facebook/dinov2-small"
DINO_SIDE = 224
IMAGENET_MEAN = 0.485, 0.456, 0.406
IMAGENET_DEVIATION = 0.229, 0.224, 0.225

# Two float32 [B, 3, H, W] batches in [0, 1] give [B] values. A higher value means more alike.
Peer = Callable[[Tensor, Tensor], Tensor]


def channels_last(images: Tensor) -> Tensor:
    """The layout in which PyTorch's convolutions are fastest."""
    return images.contiguous(memory_format=torch.channels_last)


def _frozen(model: nn.Module, device: torch.device | str) -> nn.Module:
    return model.to(device, memory_format=torch.channels_last).eval().requires_grad_(False)


def _convolutions(weights: Path) -> dict[str, Tensor]:
    """The `features` of a torchvision classifier, from a safetensors or PyTorch file."""
    if weights.suffix == ".safetensors":
        state = safetensors.torch.load_file(weights)
    else:
        state = torch.load(weights, "cpu", weights_only=True)
    prefix = "features."
    return {name.removeprefix(prefix): state[name] for name in state if name.startswith(prefix)}


def lpips_network(
    weights: Path | None = None, *, random: bool = False, device: torch.device | str = "cpu"
) -> nn.Module:
    """The `lpips` package's AlexNet distance. Gradients reach its inputs, so it serves as a loss.

    Args:
        weights: a file of torchvision's AlexNet. Without one, torchvision downloads it.
        random: leave AlexNet untrained and download nothing, which serves for timing only.
        device: where the network runs.
    """
    import lpips

    network = lpips.LPIPS(net="alex", pnet_rand=random or weights is not None, verbose=False)
    if weights is not None:
        state = _convolutions(weights)
        # The package puts layer "3" of torchvision's network under "slice2.3", and so on.
        renamed = {name: state[name.partition(".")[2]] for name in network.net.state_dict()}
        network.net.load_state_dict(renamed)
    return _frozen(network, device)


def lpips_peer(network: nn.Module) -> Peer:
    """The negated distance of an `lpips_network`."""

    @torch.inference_mode()
    def similarity(generated: Tensor, reference: Tensor) -> Tensor:
        distances = network(channels_last(generated), channels_last(reference), normalize=True)
        return -distances.flatten()

    return similarity


def dists_network(
    weights: Path | None = None, *, random: bool = False, device: torch.device | str = "cpu"
) -> nn.Module:
    """The `DISTS-pytorch` package's distance. The arguments are `lpips_network`'s, for VGG-16."""
    import DISTS_pytorch
    from torchvision.models import vgg

    if weights is None and not random:
        return _frozen(DISTS_pytorch.DISTS(), device)
    features = vgg.make_layers(vgg.cfgs["D"])
    if weights is not None:
        features.load_state_dict(_convolutions(weights))
    # The package has no argument for its trunk: it always asks torchvision for a download.
    with mock.patch("torchvision.models.vgg16", return_value=SimpleNamespace(features=features)):
        return _frozen(DISTS_pytorch.DISTS(), device)


def dists_peer(network: nn.Module) -> Peer:
    """The negated distance of a `dists_network`."""

    @torch.inference_mode()
    def similarity(generated: Tensor, reference: Tensor) -> Tensor:
        return -network(channels_last(generated), channels_last(reference)).flatten()

    return similarity


def dino_embedding(device: torch.device | str = "cpu") -> Callable[[Tensor], Tensor]:
    """A function from images to DINOv2-small's class tokens, scaled to unit length."""
    import transformers

    model = _frozen(transformers.AutoModel.from_pretrained(DINO), device)
    mean = torch.tensor(IMAGENET_MEAN, device=device).view(3, 1, 1)
    deviation = torch.tensor(IMAGENET_DEVIATION, device=device).view(3, 1, 1)

    @torch.inference_mode()
    def embed(images: Tensor) -> Tensor:
        resized = F.interpolate(images, (DINO_SIDE, DINO_SIDE), mode="bicubic", antialias=True)
        pixels = channels_last((resized - mean) / deviation)
        return F.normalize(model(pixel_values=pixels).pooler_output)

    return embed


def dino_peer(embed: Callable[[Tensor], Tensor]) -> Peer:
    """The cosine of two images' `dino_embedding`."""
    return lambda generated, reference: (embed(generated) * embed(reference)).sum(1)


def psnr(generated: Tensor, reference: Tensor) -> Tensor:
    """The peak signal-to-noise ratio over all three channels, in decibels."""
    return -10 * (generated - reference).square_().mean((1, 2, 3)).log10()


def ssim(generated: Tensor, reference: Tensor) -> Tensor:
    """scikit-image's structural similarity of the two images' luma, with its default window."""
    from skimage.metrics import structural_similarity

    def luma(images: Tensor) -> np.ndarray:
        red, green, blue = images.unbind(1)
        return (0.299 * red + 0.587 * green + 0.114 * blue).numpy(force=True)

    pairs = zip(luma(generated), luma(reference), strict=True)
    return torch.tensor([structural_similarity(*pair, data_range=1) for pair in pairs])
