"""Fitting a semantic tokenizer: k-means on the patch features of a pretrained backbone."""

from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor
from torch.nn import functional as F
from tqdm import tqdm, trange

from cige_fast.base import storage
from cige_fast.base.numerics import fixed_numerics
from cige_fast.base.scalars import as_integer
from cige_fast.data.images import ImageLike, Images
from cige_fast.models import pretrained
from cige_fast.models.probe import check_repeatable
from cige_fast.ops.codebook import Codebook
from cige_fast.tokenizers.backbone import FAMILY, PatchFeatures
from cige_fast.tokenizers.foreign import FrozenModule
from cige_fast.tokenizers.protocol import FILE, FORMAT_VERSION, MAX_SIDE

MAX_FEATURES = 2**19  # k-means runs on at most so many patches, spread over the images
MAX_IMAGES = MAX_FEATURES // 32
ROUNDS = 20


def kmeans(points: Tensor, size: int, seed: int) -> Tensor:
    """[size, D] unit-length centres of [N, D] unit-length points."""
    if len(points) < size:
        raise ValueError(f"{len(points)} points are too few for {size} codes")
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
    """Writes a tokenizer, with its own copy of the backbone, to a new folder.

    Args:
        images: what the codes are fitted to.
        name: the backbone's folder, or its name on the Hugging Face hub.
        folder: where the tokenizer goes.
        codebook_size: how many codes it gets.
        size: the side that images are resized to.
        seed: for the choice of patches, and of the first codes.
        device: where the backbone and k-means run.
    """
    codebook_size = as_integer(codebook_size, "codebook_size", 2, MAX_FEATURES)
    size = as_integer(size, "size", 1, MAX_SIDE)
    mean, std = pretrained.normalisation(name, "tokenizers")
    backbone = PatchFeatures(name, mean, std)
    encoder = FrozenModule(backbone)
    check_repeatable(encoder, (size, size), f"the backbone {name}")

    points = _sample_features(encoder, images, size, seed, device)
    if len(points) < codebook_size:
        raise ValueError(
            f"the images have {len(points)} patches, too few for {codebook_size} codes"
        )
    codebook = kmeans(points, codebook_size, seed).cpu()
    backbone.model.save_pretrained(folder / FAMILY)
    settings = {
        "family": FAMILY,
        "size": size,
        "mean": mean,
        "std": std,
        "files": storage.folder_digests(folder / FAMILY),
    }
    storage.save(folder / FILE, "tokenizer", FORMAT_VERSION, {"codebook": codebook}, settings)


def _sample_features(
    encoder: FrozenModule, images: Sequence[ImageLike], size: int, seed: int, device: torch.device
) -> Tensor:
    """[N, D] unit-length features of patches, with an equal share from each chosen image."""
    generator = torch.Generator().manual_seed(seed)
    places = torch.randperm(len(images), generator=generator)[:MAX_IMAGES]
    chosen = Images([images[place] for place in places.tolist()], "images", (0, 1))
    features = []
    with tqdm(total=chosen.count, desc="features", unit="image", disable=None) as progress:
        for pixels in chosen.chunks((size, size), device, "auto"):
            with fixed_numerics(device, "fp32"):
                grids = encoder(pixels.unit("auto").contiguous())
            patches = grids.permute(0, 2, 3, 1).flatten(0, 2)
            share = MAX_FEATURES * len(grids) // chosen.count
            kept = torch.randperm(len(patches), generator=generator)[:share]
            features.append(F.normalize(patches[kept]))
            progress.update(len(grids))
    return torch.cat(features)
