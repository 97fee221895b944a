"""Fitting a semantic tokenizer: k-means on the patch features of a pretrained backbone."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from tqdm import tqdm, trange

from cige_fast.base import storage
from cige_fast.base.checks import as_integer
from cige_fast.data.images import ImageLike, Images
from cige_fast.models import pretrained
from cige_fast.ops.codebook import Codebook
from cige_fast.tokenizers.backbone import FAMILY, PatchFeatures
from cige_fast.tokenizers.foreign import EncoderTokenizer
from cige_fast.tokenizers.protocol import FILE, FORMAT_VERSION

MAX_FEATURES = 2**19  # k-means runs on at most so many patches, spread over all the images
ROUNDS = 20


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
    images: Sequence[ImageLike],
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
