"""The photos, latents and tokens that the benchmarks run on."""

import numpy as np
import torch
from PIL import Image
from torch import Tensor

import cige_fast as cige
from cige_fast import damage
from cige_fast.cli.demo import sample_photos
from cige_fast.files import list_images, read_image
from cige_fast.images import Pixels
from cige_fast.tokenizers.vqvae import VQVAE


def photos(folder: str | None, count: int) -> np.ndarray:
    """uint8 [count, 256, 256, 3]. Past the folder's end they repeat, mirrored and rolled."""
    if folder is None:
        found = sample_photos()
    else:
        images = (Image.fromarray(read_image(path)) for path in list_images(folder)[:count])
        found = np.stack([image.resize((256, 256)) for image in images])
    rounds = (divmod(number, len(found)) for number in range(count))
    return np.stack([np.roll(found[i][:, :: 1 - lap % 2 * 2], 3 * lap, 1) for lap, i in rounds])


def pairs(folder: str | None, count: int) -> tuple[Tensor, Tensor]:
    """Blurred copies and their photos, as float32 [count, 3, 256, 256]."""
    clean = photos(folder, count)
    generated, reference = (
        torch.from_numpy(pixels).permute(0, 3, 1, 2).contiguous() / 255
        for pixels in (damage.blur(clean, 2), clean)
    )
    return generated, reference


def latents(tokenizer: cige.tokenizers.Tokenizer, images: Tensor) -> tuple[Tensor, Tensor]:
    """A VQ-VAE's codebook, and its latents [B * 1024, 64] of the images."""
    assert isinstance(tokenizer, VQVAE)
    parts = [tokenizer.latents(Pixels(part)).flatten(0, 2) for part in images.split(16)]
    return tokenizer.weights["codebook"].to(images.device), torch.cat(parts)
