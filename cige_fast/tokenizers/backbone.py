"""A semantic tokenizer: k-means on the patch features of a pretrained transformers backbone."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from tqdm import tqdm, trange

from cige_fast import pretrained, storage
from cige_fast.extras import require
from cige_fast.images import Images
from cige_fast.ops.checks import as_integer
from cige_fast.ops.lookup import Codebook
from cige_fast.tokenizers.foreign import EncoderTokenizer
from cige_fast.tokenizers.protocol import FILE, FORMAT_VERSION

FAMILY = "backbone"  # also the subfolder that holds it
MAX_FEATURES = 2**19  # k-means runs on at most so many patches, spread over all the images
ROUNDS = 20


class PatchFeatures(nn.Module):
    """[B, 3, H, W] images in [0, 1] -> the last layer's features [B, D, H', W']."""

    mean: Tensor
    std: Tensor

    def __init__(self, source: str | Path, mean: Sequence[float], std: Sequence[float]) -> None:
        super().__init__()
        self.model = require("transformers", "tokenizers").AutoModel.from_pretrained(
            source, dtype=torch.float32
        )
        self.model = getattr(self.model, "vision_model", self.model)
        self.register_buffer("mean", torch.tensor(mean).view(3, 1, 1))
        self.register_buffer("std", torch.tensor(std).view(3, 1, 1))
        self.options = pretrained.any_size(self.model)

    def forward(self, images: Tensor) -> Tensor:
        features = self.model(
            pixel_values=(images - self.mean) / self.std, **self.options
        ).last_hidden_state
        if features.dim() == 4:
            return features
        height, width = (side // self.model.config.patch_size for side in images.shape[2:])
        # Class and register tokens come first.
        return features[:, -height * width :].mT.unflatten(2, (height, width))


def kmeans(points: Tensor, size: int, seed: int) -> Tensor:
    """Unit-length centres of [N, D] unit-length points."""
    generator = torch.Generator().manual_seed(seed)

    def draw() -> Tensor:
        return points[torch.randperm(len(points), generator=generator)[:size]]

    centres = draw()
    for _ in trange(ROUNDS, desc="k-means", unit="round", disable=None):
        ids = Codebook(centres).lookup(points)
        sums = torch.zeros_like(centres).index_add_(0, ids, points)
        unused = torch.bincount(ids, minlength=size) == 0
        centres = torch.where(unused[:, None], draw(), F.normalize(sums))
    return centres


def fit(
    images: Sequence[Any],
    name: str,
    folder: Path,
    codebook_size: int,
    size: int,
    seed: int,
    device: torch.device,
) -> None:
    """Writes a tokenizer to a new folder, with its own copy of the backbone."""
    as_integer(codebook_size, "codebook_size", 2, MAX_FEATURES)
    mean, std = pretrained.normalisation(name, "tokenizers")
    settings: dict[str, Any] = {"family": FAMILY, "size": size, "mean": mean, "std": std}
    encoder = PatchFeatures(name, mean, std)
    runner = EncoderTokenizer(encoder, torch.ones(1, 1), input_range=(0, 1), size=size)

    generator, features = torch.Generator().manual_seed(seed), []
    chosen = [
        images[i]
        for i in torch.randperm(len(images), generator=generator)[: MAX_FEATURES // 32].tolist()
    ]
    with tqdm(total=len(chosen), desc="features", unit="image", disable=None) as progress:
        for pixels in Images(chosen, "images", (0, 1)).chunks(runner.size, device, "auto"):
            patches = runner.run(pixels.unit("auto")).permute(0, 2, 3, 1).flatten(0, 2)
            kept = torch.randperm(len(patches), generator=generator)[
                : MAX_FEATURES * len(pixels.values) // len(chosen)
            ]
            features.append(F.normalize(patches[kept]))
            progress.update(len(pixels.values))
    points = torch.cat(features)
    if len(points) < codebook_size:
        raise ValueError(
            f"the images have {len(points)} patches, too few for {codebook_size} codes"
        )
    codebook = kmeans(points, codebook_size, seed).cpu()
    encoder.model.save_pretrained(folder / FAMILY)
    settings["files"] = storage.folder_digests(folder / FAMILY)
    storage.save(folder / FILE, "tokenizer", FORMAT_VERSION, {"codebook": codebook}, settings)


def load_backbone(
    folder: Path, tensors: Mapping[str, Tensor], settings: Mapping[str, Any], digest: str
) -> EncoderTokenizer:
    if storage.folder_digests(folder / FAMILY) != settings["files"]:
        raise ValueError(f"{folder / FAMILY} is not the backbone that this tokenizer was fitted on")
    encoder = PatchFeatures(folder / FAMILY, settings["mean"], settings["std"])
    tokenizer = EncoderTokenizer(
        encoder, tensors["codebook"], input_range=(0, 1), metric="cosine", size=settings["size"]
    )
    tokenizer.hash = digest  # the names of a model's weights change between transformers releases
    return tokenizer
