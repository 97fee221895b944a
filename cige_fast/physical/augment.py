"""Random changes to uint8 [B, 3, S, S] views that leave their labels true."""

import math

import torch
from torch import Tensor
from torch.nn import functional as F

SHIFT = 0.2  # at most, of half the side
ANGLES = math.radians(10), math.radians(90)
TURNED = 0.5  # the share of the maps that are rotated


def flipped(views: Tensor) -> Tensor:
    mirror = torch.rand(len(views), 1, 1, 1).to(views.device) < 0.5
    return torch.where(mirror, views.flip(3), views)


def moved(maps: Tensor) -> Tensor:
    """Flipped, shifted and rotated. A map shrinks where it must, as a cut limb would be wrong."""
    maps, count, side = flipped(maps), len(maps), maps.shape[2]
    angle = torch.empty(count).uniform_(*ANGLES) * torch.randn(count).sign()
    angle *= torch.rand(count) < TURNED
    turn = torch.stack([angle.cos(), -angle.sin(), angle.sin(), angle.cos()], 1).view(-1, 2, 2)
    turn, shift = turn.to(maps.device), (SHIFT * (2 * torch.rand(count, 2) - 1)).to(maps.device)
    axis = (2 * torch.arange(side, device=maps.device) + 1) / side - 1
    places = torch.cartesian_prod(axis, axis).flip(1) @ turn.mT  # where each pixel goes, as (x, y)
    body = maps.amax(1).flatten(1)[..., None] > 0
    reach = (places.abs() * body).amax(1)
    scale = (1 / reach.amax(1, keepdim=True)).clamp_max(1)
    shift = shift.clamp(reach * scale - 1, 1 - reach * scale)
    back = turn.mT / scale[..., None]
    grid = F.affine_grid(torch.cat([back, -back @ shift[..., None]], 2), list(maps.shape), False)
    return F.grid_sample(maps.float(), grid, "nearest", align_corners=False).byte()
