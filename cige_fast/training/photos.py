"""Reading the photos that a tokenizer is trained on, which are all held in memory."""

from collections.abc import Iterator, Sequence

from PIL import Image

from cige_fast.data.batches import decoded
from cige_fast.data.files import Readable

MAX_PHOTOS = 10_000
MAX_ASPECT = 4


def read_photos(images: Sequence[Readable]) -> Iterator[Image.Image]:
    """Each photo in turn; of a panorama, only its start."""
    if len(images) > MAX_PHOTOS:
        raise ValueError(f"training holds at most {MAX_PHOTOS:,} photos, not {len(images):,}")
    for batch in decoded(images, "reading"):
        for pixels in batch.pixels:
            longest = MAX_ASPECT * min(pixels.shape[:2])
            yield Image.fromarray(pixels[:longest, :longest])


def with_short_side(photo: Image.Image, side: int) -> Image.Image:
    """The photo in its own proportions, with its shorter side of that length."""
    short = min(photo.size)
    return photo.resize((photo.width * side // short, photo.height * side // short))
