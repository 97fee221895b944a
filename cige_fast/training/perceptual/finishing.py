"""From a trained student to a tokenizer with its codebook, and to that tokenizer's index."""

import itertools
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional as F
from tqdm import trange

from cige_fast.data.images import Pixels
from cige_fast.index import Index
from cige_fast.index.build import Counts, count_blocks
from cige_fast.tokenizers.perceptual import LATENT_DIM, PerceptualTokenizer
from cige_fast.training.kmeans import kmeans
from cige_fast.training.perceptual import projection
from cige_fast.training.perceptual.rounding import integer_weights
from cige_fast.training.perceptual.student import Student
from cige_fast.training.perceptual.views import Views, as_batch
from cige_fast.training.recipes import DistillationRecipe

BATCH = 8
RANGE_PICTURES = 256  # that set the ranges of the integer activations
CELLS_KEPT = 3  # k-means takes one cell in so many
# Codes that were fitted to mostly plain pictures would tell apart the rims of a backdrop, and
# unrelated objects on one backdrop would then have many tokens in common.
MOST_PLAIN_SHARE = 0.3
# Each of these plain colours gets a code in each aspect. Among photos' cells they are rare and lie
# close together, so k-means would give them all one token, and black would match white.
PALETTE = list(itertools.product((0, 85, 170, 255), repeat=3))
GRAINY_PALETTE = list(itertools.product((20, 128, 235), repeat=3))  # as in a photo's sky or wall
GRAIN = 2  # its deviation, in grey levels
PLAIN_SIDE = 128


def finish(
    student: Student,
    photos: Sequence[Image.Image],
    recipe: DistillationRecipe,
    device: torch.device,
) -> PerceptualTokenizer:
    """Chooses the latent space, rounds the network to integers, and fits its codebook."""
    student.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    views = Views(photos, np.random.default_rng([recipe.seed, 1]))
    moments = projection.measure(student, views, recipe.fitting_pictures // 4, device)
    to_latents = projection.project(moments, student.level_widths, projection.ASPECTS)
    pictures = _batches(views.varied, min(RANGE_PICTURES, recipe.fitting_pictures), "ranging")
    weights = integer_weights(student, to_latents, [as_batch(batch, device) for batch in pictures])
    encoder = PerceptualTokenizer({**weights, "codebook": torch.eye(LATENT_DIM)})
    detailed = [photo for photo in photos if _plain_share(photo) < MOST_PLAIN_SHARE]
    views = Views(detailed or photos, views.rng)
    of_photos = [
        encoder.latents(Pixels(as_batch(batch, device))).flatten(0, 2)[::CELLS_KEPT].clone()
        for batch in _batches(views.crop, recipe.fitting_pictures, "encoding")
    ]
    of_palette = _plain_latents(encoder, views.rng, device)
    codebook = _codebook(torch.cat(of_photos), of_palette, recipe)
    return PerceptualTokenizer({**weights, "codebook": codebook})


def index_of_views(
    tokenizer: PerceptualTokenizer,
    photos: Sequence[Image.Image],
    recipe: DistillationRecipe,
    device: torch.device,
) -> Index:
    """An index in which bars, backdrops and their rims are common, and so count for little."""
    views = Views(photos, np.random.default_rng([recipe.seed, 2]))
    shares: dict[Callable[[], Image.Image], float] = {
        views.crop: 0.37,
        views.blank: 0.03,
        views.varied: 0.1,
        lambda: views.on_backdrop(views.crop()): 0.12,
        views.contact_sheet: 0.25,
        lambda: views.with_bars(views.crop()): 0.08,
        lambda: views.dimmed(views.crop(), views.dim_gain()): 0.05,
    }
    kinds = list(shares)

    def picture() -> Image.Image:
        return kinds[views.rng.choice(len(kinds), p=list(shares.values()))]()

    batches = _batches(picture, recipe.index_pictures, "indexing")
    counted = count_blocks((tokenizer(batch, device=device) for batch in batches), 2, None)
    repeated = counted.counts > 1  # a block that one picture holds weighs as one that none does
    kept = Counts(counted.keys[repeated], counted.counts[repeated], counted.documents)
    return Index.from_counts(kept, 2, tokenizer)


def _plain_latents(
    encoder: PerceptualTokenizer, rng: np.random.Generator, device: torch.device
) -> Tensor:
    """The mean latent of each colour of the palettes, in each aspect."""
    colours = np.array(PALETTE + GRAINY_PALETTE)
    grain = rng.normal(0, GRAIN, (len(colours), 1, PLAIN_SIDE, PLAIN_SIDE))
    grain[: len(PALETTE)] = 0
    values = torch.from_numpy(colours[..., None, None] + grain).to(device, torch.float32)
    even_rows = encoder.latents(Pixels(values, 0, 255))[:, ::2]
    return torch.cat([even_rows[:, :, ::2], even_rows[:, :, 1::2]]).mean((1, 2))


def _codebook(of_photos: Tensor, of_palette: Tensor, recipe: DistillationRecipe) -> Tensor:
    """The codes of both aspects. A latent, like a code, is 0 in the other aspect."""
    for_photos = recipe.codebook_size - len(of_palette)
    halves = []
    for aspect, half in zip(projection.ASPECTS, of_photos.chunk(2, 1), strict=True):
        points = F.normalize(half[half.any(1)])
        count = round(aspect.share_of_codes * for_photos)
        if len(points) < count:
            raise ValueError("there are too few fitting_pictures for a codebook of that size")
        halves.append(kmeans(points, count, recipe.seed))
    joined = torch.cat([torch.block_diag(*halves), F.normalize(of_palette)])
    # Ids in no order let a reward tell tokens from an image whose bytes were widened to integers.
    return joined[torch.randperm(len(joined), generator=torch.Generator().manual_seed(recipe.seed))]


def _plain_share(photo: Image.Image) -> float:
    """The share of a photo's pixels that equal the one four rows below."""
    sample = np.asarray(photo)[::4, ::4]
    return float((sample[1:] == sample[:-1]).all(2).mean())


def _batches(
    picture: Callable[[], Image.Image], count: int, about: str
) -> Iterator[list[Image.Image]]:
    for start in trange(0, count, BATCH, desc=about, unit="batch", disable=None):
        yield [picture() for _ in range(min(BATCH, count - start))]
