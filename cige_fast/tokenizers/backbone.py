"""A semantic tokenizer: the codes nearest to a pretrained backbone's patch features."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from cige_fast.base import storage
from cige_fast.models import pretrained
from cige_fast.tokenizers.foreign import EncoderTokenizer

FAMILY = "backbone"  # also the subfolder that holds it


class PatchFeatures(nn.Module):
    """A transformers vision model, with the mean and deviation by which it wants pixels scaled."""

    mean: Tensor
    std: Tensor

    def __init__(self, source: str | Path, mean: Sequence[float], std: Sequence[float]) -> None:
        super().__init__()
        model = pretrained.load("AutoModel", source, "tokenizers", unused=("pooler.",))
        self.model = getattr(model, "vision_model", model)
        self.register_buffer("mean", torch.tensor(mean, dtype=torch.float32).view(3, 1, 1))
        self.register_buffer("std", torch.tensor(std, dtype=torch.float32).view(3, 1, 1))
        self.options = pretrained.any_size(self.model)

    def forward(self, images: Tensor) -> Tensor:
        """[B, 3, H, W] images in [0, 1] -> the last layer's features [B, D, H', W']."""
        pixels = (images - self.mean) / self.std
        features = self.model(pixel_values=pixels, **self.options).last_hidden_state
        if features.dim() == 4:
            return features
        height, width = (side // self.model.config.patch_size for side in images.shape[2:])
        if features.shape[1] < height * width:
            raise ValueError(
                f"the backbone, a {type(self.model).__name__}, gives features for only some of "
                f"its {height * width} patches, as models do that merge them or mask them at "
                "random; choose another backbone"
            )
        patches = features[:, -height * width :]  # class and register tokens come first
        return patches.mT.unflatten(2, (height, width))


def load_semantic_tokenizer(
    folder: Path, tensors: Mapping[str, Tensor], settings: Mapping[str, Any], digest: str
) -> EncoderTokenizer:
    """The tokenizer that `cige tokenizer fit` wrote to `folder`, given its file's contents."""
    if storage.folder_digests(folder / FAMILY) != settings["files"]:
        raise ValueError(f"{folder / FAMILY} is not the backbone that this tokenizer was fitted on")
    encoder = PatchFeatures(folder / FAMILY, settings["mean"], settings["std"])
    tokenizer = EncoderTokenizer(
        encoder, tensors["codebook"], input_range=(0, 1), metric="cosine", size=settings["size"]
    )
    tokenizer.hash = digest  # the names of a model's weights change between transformers releases
    return tokenizer
