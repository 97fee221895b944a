"""Training of the VQ-VAE tokenizer."""

import math
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional as F
from tqdm import trange

from cige_fast.data import damage
from cige_fast.index import Index
from cige_fast.models.perceptual import PerceptualLoss
from cige_fast.tokenizers.vqvae import VQVAE
from cige_fast.training.descent import Descent
from cige_fast.training.networks import Decoder, Encoder, MovingCodebook
from cige_fast.training.photos import with_short_side
from cige_fast.training.recipes import TokenizerRecipe
from cige_fast.training.seeding import seeded

CROP = 64
SHORT_SIDES = (192, 256, 320)  # each photo is kept in memory at these scales
VIEWS = 8  # of each photo in the index


def at_each_scale(photo: Image.Image) -> list[np.ndarray]:
    """The photo's pixels at each of the training scales."""
    return [np.asarray(with_short_side(photo, side)) for side in SHORT_SIDES]


def _sample(
    photos: Sequence[np.ndarray],
    recipe: TokenizerRecipe,
    rng: np.random.Generator,
    device: torch.device,
) -> Tensor:
    """[2 * batch size, 3, CROP, CROP]: crops, then a twin of each that should get the same tokens.

    Every twin is JPEG-coded; half are shifted by a pixel, and half are blended with noise.
    """
    count = recipe.batch_size
    crops = []
    twins = []
    for number, choice in enumerate(rng.integers(len(photos), size=count)):
        photo = photos[choice]
        top, left = rng.integers(1, np.subtract(photo.shape[:2], CROP))
        down, right = rng.integers(-1, 2, size=2) if number >= count // 2 else (0, 0)
        crops.append(photo[top : top + CROP, left : left + CROP])
        twins.append(photo[top + down : top + down + CROP, left + right : left + right + CROP])
    coded = damage.jpeg(np.concatenate(twins)[None], int(rng.integers(75, 96)))[0]
    pixels = torch.from_numpy(np.concatenate([*crops, coded])).to(device)
    batch = pixels.view(-1, CROP, CROP, 3).permute(0, 3, 1, 2) / 255
    hazy = batch[count::2]
    share = recipe.haze * torch.rand(len(hazy), 1, 1, 1, device=device)
    hazy.lerp_(0.5 + 0.15 * torch.randn_like(hazy), share)
    return batch.flip(3) if rng.integers(2) else batch


def index_of_views(photos: Sequence[Sequence[np.ndarray]], tokenizer: VQVAE, seed: int) -> Index:
    """An index of each photo whole and in random crops, half of them mirrored."""
    rng = np.random.default_rng(seed)

    def views(photo: np.ndarray) -> Iterator[np.ndarray]:
        for number in range(VIEWS):
            sides = np.array(photo.shape[:2])
            share = rng.uniform(0.6, 1) if number else 1
            kept = (sides * share).astype(int)
            top, left = rng.integers(sides - kept + 1)
            crop = photo[top : top + kept[0], left : left + kept[1]]
            yield crop[:, ::-1] if number % 2 else crop

    return Index.build((tokenizer(list(views(scales[-1]))) for scales in photos), 2, tokenizer)


def train(
    photos: Sequence[Sequence[np.ndarray]], recipe: TokenizerRecipe, device: torch.device
) -> VQVAE:
    """Trains a VQ-VAE, and returns its encoder and codebook as a tokenizer."""
    with seeded(recipe.seed, device):
        return _train(photos, recipe, device)


def _train(
    photos: Sequence[Sequence[np.ndarray]], recipe: TokenizerRecipe, device: torch.device
) -> VQVAE:
    rng = np.random.default_rng(recipe.seed)
    scaled = [photo for scales in photos for photo in scales]
    encoder = Encoder()
    decoder = Decoder()
    # Each code averages its last 25 latents or so, whatever the batch size.
    latents_per_step = recipe.batch_size * (CROP // 8) ** 2
    decay = max(0.5, 1 - latents_per_step / (25 * recipe.codebook_size))
    codebook = MovingCodebook(recipe.codebook_size, decay)
    perceptual = PerceptualLoss(recipe.perceptual_model)
    modules = torch.nn.ModuleList([encoder, decoder, codebook, perceptual])
    modules.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    parameters = [*encoder.parameters(), *decoder.parameters()]
    optimizer = torch.optim.AdamW(parameters, recipe.learning_rate, weight_decay=0.05)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer,
        lambda step: min(
            20 * (step + 1) / recipe.steps, math.cos(step / recipe.steps * math.pi / 2) ** 2
        ),
    )
    descent = Descent(optimizer)
    progress = trange(recipe.steps, desc="training", unit="step", disable=None)
    for step in progress:
        batch = _sample(scaled, recipe, rng, device)
        images = batch[: recipe.batch_size]
        latents, twins = encoder(batch).permute(0, 2, 3, 1).chunk(2)
        reseed = step < 0.95 * recipe.steps  # the last codes need time to settle
        codes = codebook(latents.flatten(0, 2), reseed).view_as(latents)
        quantised = (latents + (codes - latents).detach()).permute(0, 3, 1, 2)
        with torch.autocast(batch.device.type, torch.bfloat16):
            decoded = decoder(quantised).float()
            reconstruction = 4 * F.l1_loss(decoded, images) + perceptual(decoded, images)
        # A token flips when its latent moves far compared with the spacing of the codes there.
        spacing = (latents - codes).detach().norm(dim=-1)
        drift = ((latents - twins).norm(dim=-1) / (spacing + 0.5 * spacing.mean())).mean()
        commitment = F.mse_loss(latents, codes)
        # Both are cheapest if the latents shrink to the mean colour, so correlation has a price.
        correlation = latents.flatten(0, 2).T.cov().square().mean()
        loss = reconstruction + recipe.commitment * commitment
        loss = loss + recipe.steadiness * drift + recipe.spread * correlation
        descent.step(loss, f"at step {step}")
        schedule.step()
        if step % 50 == 0:
            progress.set_postfix(reconstruction=reconstruction.item(), drift=drift.item())
    return VQVAE({**encoder.folded(), "codebook": codebook.codes})
