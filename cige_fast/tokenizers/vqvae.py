"""The VQ-VAE tokenizer: a small convolutional encoder and its codebook."""

from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor

from cige_fast.base import storage
from cige_fast.base.choices import Backend, Precision
from cige_fast.data.images import Pixels, Size
from cige_fast.ops.codebook import Codebook
from cige_fast.ops.conv import Layer
from cige_fast.ops.patches import as_patches
from cige_fast.tokenizers.protocol import FILE, FORMAT_VERSION, Quantizer

PATCH = 4  # the encoder reads the image as 4x4 patches of 48 channels
LATENT_DIM = 64
# (output channels, kernel, stride) of each layer; a ReLU follows all but the last.
LAYERS = ((64, 4, 2), (64, 3, 1), (128, 1, 1), (LATENT_DIM, 1, 1))


def _check_weights(weights: Mapping[str, Tensor]) -> None:
    codes = len(weights["codebook"]) if "codebook" in weights else 0
    shapes: dict[str, tuple[int, ...]] = {"codebook": (codes, LATENT_DIM)}
    inputs = 3 * PATCH**2
    for number, (outputs, kernel, _) in enumerate(LAYERS):
        shapes[f"layers.{number}.weight"] = outputs, inputs, kernel, kernel
        shapes[f"layers.{number}.bias"] = (outputs,)
        inputs = outputs
    if {name: tensor.shape for name, tensor in weights.items()} != shapes:
        raise ValueError(f"the tokenizer's weights must have the shapes {shapes}")
    if not all(part.dtype == torch.float32 and part.isfinite().all() for part in weights.values()):
        raise ValueError("the tokenizer's weights must be finite float32")


class VQVAE(Quantizer):
    """The paper's kind of tokenizer, whose tokens follow local colour and structure."""

    size = (256, 256)
    stride = 8
    runs_on_our_ops = True

    def __init__(self, weights: Mapping[str, Tensor]) -> None:
        _check_weights(weights)
        self.weights = {
            name: part.detach().cpu().contiguous().clone() for name, part in weights.items()
        }
        self.hash = storage.digest(self.weights, {})
        self.codebook = Codebook(self.weights["codebook"])
        self.codebook_size = self.codebook.size
        self.layers = [
            Layer(
                self.weights[f"layers.{number}.weight"],
                self.weights[f"layers.{number}.bias"],
                stride,
                relu=number + 1 < len(LAYERS),
            )
            for number, (_, _, stride) in enumerate(LAYERS)
        ]

    def grid(self, size: Size) -> Size:
        return size[0] // self.stride, size[1] // self.stride

    def save(self, folder: storage.PathLike) -> None:
        """Writes the tokenizer's file into a folder."""
        storage.save(Path(folder) / FILE, "tokenizer", FORMAT_VERSION, self.weights, {})

    def latents(
        self, pixels: Pixels, precision: Precision = "fp32", backend: Backend = "auto"
    ) -> Tensor:
        """float32 [B, H / 8, W / 8, 64]."""
        values = pixels.patches(PATCH, backend)
        for layer in self.layers:
            values = layer(values, precision, backend)
        return values

    def traced_latents(
        self, unit: Tensor, precision: Precision, backend: Backend = "auto"
    ) -> Tensor:
        values = as_patches(unit, PATCH)
        for layer in self.layers:
            values = layer.traced(values, precision, backend)
        return values

    def encode(self, pixels: Pixels, precision: Precision, backend: Backend) -> Tensor:
        return self.codebook.lookup(self.latents(pixels, precision, backend), backend, check=False)
