"""The photos, latents and tokens that the benchmarks run on."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

import cige_fast as cige
from cige_fast.cli.demo import sample_photos
from cige_fast.data import damage
from cige_fast.data.files import read_any
from cige_fast.data.images import Pixels
from cige_fast.data.sources import list_images
from cige_fast.tokenizers.vqvae import PATCH, VQVAE
from tests import oracle

PHOTOS_HELP = "the photos to run on; default: scikit-image's samples"


def paper_reward(tokenizer: Any = "vqvae", **options: Any) -> cige.Reward:
    """CIGE as the paper has it, with plain counts and by default the shipped VQ-VAE."""
    return cige.Reward(tokenizer, tf="count", **options)


def photos(folder: str | None, count: int) -> np.ndarray:
    """uint8 [count, 256, 256, 3]. Past the folder's end they repeat, mirrored and rolled."""
    if folder is None:
        found = sample_photos()
    else:
        images = (Image.fromarray(read_any(path)) for path in list_images(folder)[:count])
        found = np.stack([image.resize((256, 256)) for image in images])
    chosen = []
    for number in range(count):
        lap, place = divmod(number, len(found))
        photo = found[place][:, ::-1] if lap % 2 else found[place]
        chosen.append(np.roll(photo, 3 * lap, 1))
    return np.stack(chosen)


def as_unit(pixels: np.ndarray) -> Tensor:
    """uint8 [B, H, W, 3] as contiguous float32 [B, 3, H, W] in [0, 1]."""
    return torch.from_numpy(pixels).permute(0, 3, 1, 2).contiguous() / 255


def pairs(folder: str | None, count: int) -> tuple[Tensor, Tensor]:
    """Blurred copies and their photos, as float32 [count, 3, 256, 256]."""
    clean = photos(folder, count)
    return as_unit(damage.blur(clean, 2)), as_unit(clean)


def latents(tokenizer: VQVAE, images: Tensor) -> tuple[Tensor, Tensor]:
    """A VQ-VAE's codebook, and its latents [B * 1024, 64] of the images."""
    parts = [tokenizer.latents(Pixels(part)).flatten(0, 2) for part in images.split(16)]
    return tokenizer.weights["codebook"].to(images.device), torch.cat(parts)


def grey_patches(images: Tensor) -> Tensor:
    """The 8×8 patches of the images in grey, as [N, 64] vectors."""
    return images.mean(1).unfold(1, 8, 8).unfold(2, 8, 8).reshape(-1, 64)


def hidden_features(images: Tensor) -> Tensor:
    """The output of the shipped VQ-VAE's second layer."""
    first, second = cige.load_tokenizer("vqvae").layers[:2]
    parts = (Pixels(part).patches(PATCH, "auto") for part in images.split(16))
    return torch.cat([second(first(part)).flatten(0, 2) for part in parts])


def kmeans_codebook(vectors: Tensor, queries: int) -> tuple[Tensor, Tensor]:
    """8192 k-means codes of [N, 64] vectors, and the first `queries`, which they never saw."""
    held_out = vectors[:queries]
    points = vectors[queries:][: 2**17]
    codes = points[torch.randperm(len(points), generator=torch.Generator().manual_seed(0))[:8192]]
    for _ in range(5):
        ids = cige.Codebook(codes).lookup(points)
        codes = codes.scatter_reduce(
            0, ids[:, None].expand(-1, 64), points, "mean", include_self=False
        )
    return codes, held_out


def share_wrong(ids: Tensor, exact: Tensor, latents: Tensor, codes: Tensor) -> float:
    """The share of ids that the definition does not allow, given ids that it does."""
    differ = ids != exact
    if not differ.any():
        return 0.0
    return int(oracle.inexact(ids[differ], latents[differ], codes).sum()) / len(ids)


def peak_memory() -> int:
    """This process's peak, in bytes. `ru_maxrss` would include that of its parent."""
    status = Path("/proc/self/status").read_text()
    kilobytes = status.split("VmHWM:")[1].split()[0]
    return 1024 * int(kilobytes)
