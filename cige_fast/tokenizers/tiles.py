"""Images at their own resolution, as tiles of the size that a tokenizer is made for."""

import math
from dataclasses import dataclass
from typing import NamedTuple, Self

import torch
from torch import Tensor

from cige_fast.base.choices import Backend, Precision
from cige_fast.data.images import Images, Pixels, Size, chunk_length
from cige_fast.tokenizers.protocol import Tokenizer


def _starts(side: int, tile: int) -> list[int]:
    """The fewest evenly spread tiles that cover a side."""
    gaps = math.ceil(side / tile) - 1
    return [(side - tile) * number // max(1, gaps) for number in range(gaps + 1)]


@dataclass(frozen=True)
class Tiling:
    """Equal tiles that cover an image of `size`. They overlap where they do not divide it."""

    size: Size
    tile: Size

    @classmethod
    def of(cls, size: Size, tokenizer: Tokenizer, n: int) -> Self:
        """The tiles for that tokenizer, each of which must hold a block of n×n tokens."""
        height, width = (
            min(usual, side - side % tokenizer.stride)
            for side, usual in zip(size, tokenizer.size, strict=True)
        )
        if min(height, width) == 0 or min(tokenizer.grid((height, width))) < n:
            raise ValueError(
                f"an image of {describe(size)} is too small for size='native': it holds no block "
                f"of {n}x{n} tokens; leave size out, and the image is enlarged"
            )
        return cls(size, (height, width))

    @property
    def corners(self) -> list[tuple[int, int]]:
        """The top row and left column of each tile."""
        tops = _starts(self.size[0], self.tile[0])
        lefts = _starts(self.size[1], self.tile[1])
        return [(top, left) for top in tops for left in lefts]

    def cut(self, images: Tensor) -> list[Tensor]:
        """A [B, 3, h, w] view of [B, 3, H, W] images for each tile."""
        height, width = self.tile
        return [images[..., top : top + height, left : left + width] for top, left in self.corners]

    def pasted(self, maps: Tensor) -> Tensor:
        """One map over the whole image from a [tiles, h, w] map over each tile's tokens."""
        _, rows, columns = maps.shape
        down = rows / self.tile[0]
        across = columns / self.tile[1]
        places = [(round(top * down), round(left * across)) for top, left in self.corners]
        whole = maps.new_zeros(places[-1][0] + rows, places[-1][1] + columns)
        for tile_map, (top, left) in zip(maps, places, strict=True):
            whole[top : top + rows, left : left + columns] = tile_map
        return whole


class Tiled(NamedTuple):
    """One image's tiling, and the int64 [tiles, h, w] tokens of its tiles."""

    tiling: Tiling
    tokens: Tensor


def describe(size: Size) -> str:
    """A size as people write it, the width first."""
    return f"{size[1]}x{size[0]} px"


def tiled_tokens(
    images: Images,
    tokenizer: Tokenizer,
    n: int,
    device: torch.device,
    precision: Precision,
    backend: Backend,
) -> list[Tiled]:
    """The tiles of each image as tokens, where a block has n×n of them."""
    found = []
    for pixels in images.unresized(device):
        tiling = Tiling.of(pixels.size, tokenizer, n)
        tiles = [Pixels(view, pixels.low, pixels.span) for view in tiling.cut(pixels.values)]
        count = len(pixels.values)
        at_once = max(1, chunk_length(tiling.tile, device) // count)
        parts = []
        for start in range(0, len(tiles), at_once):
            chunk = Pixels.joined(tiles[start : start + at_once], backend)
            parts.append(tokenizer.encode(chunk, precision, backend))
        by_tile = torch.cat(parts).unflatten(0, (len(tiles), count))
        found += [Tiled(tiling, tokens) for tokens in by_tile.unbind(1)]
    return found
