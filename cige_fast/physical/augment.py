"""Random changes to uint8 [B, 3, S, S] views that leave their labels true."""

import math

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

SHIFT = 0.2  # at most, as a share of half the side
ANGLES = math.radians(10), math.radians(90)
TURNED = 0.5  # the share of the maps that are rotated


def flipped(views: Tensor, rng: np.random.Generator) -> Tensor:
    """About half of the views mirrored."""
    mirror = torch.from_numpy(rng.random(len(views)) < 0.5).to(views.device)
    return torch.where(mirror[:, None, None, None], views.flip(3), views)


def moved(maps: Tensor, rng: np.random.Generator) -> Tensor:
    """Flipped, shifted and rotated. A map shrinks where it must, as a cut limb would be wrong."""
    maps = flipped(maps, rng)
    count, _, side, _ = maps.shape
    turn = _rotations(count, rng).to(maps.device)
    shift = torch.from_numpy(rng.uniform(-SHIFT, SHIFT, (count, 2))).float().to(maps.device)

    # Places are (x, y), from -1 to 1 across the map.
    axis = (2 * torch.arange(side, device=maps.device) + 1) / side - 1
    turned_places = torch.cartesian_prod(axis, axis).flip(1) @ turn.mT  # [B, pixels, 2]
    is_body = maps.amax(1).flatten(1)[..., None] > 0
    reach = (turned_places.abs() * is_body).amax(1)  # [B, 2]
    scale = (1 / reach.amax(1, keepdim=True)).clamp_max(1)
    room = 1 - reach * scale
    shift = shift.clamp(-room, room)

    # The grid says where each new pixel comes from, so it takes the inverse of the movement.
    back = turn.mT / scale[..., None]
    inverse = torch.cat([back, -back @ shift[..., None]], 2)
    grid = F.affine_grid(inverse, list(maps.shape), align_corners=False)
    return F.grid_sample(maps.float(), grid, "nearest", align_corners=False).byte()


def _rotations(count: int, rng: np.random.Generator) -> Tensor:
    """[count, 2, 2] matrices."""
    either_way = rng.uniform(*ANGLES, count) * rng.choice([-1, 1], count)
    angle = torch.from_numpy(np.where(rng.random(count) < TURNED, either_way, 0)).float()
    return torch.stack([angle.cos(), -angle.sin(), angle.sin(), angle.cos()], 1).view(-1, 2, 2)
