"""Trains a 4x enlarger on L1, then on L1 plus CIGE: python enlarger.py PHOTOS OUTPUT [STEPS]"""

import sys
from collections.abc import Callable, Iterator

import torch
from safetensors.torch import save_model
from torch import Tensor, nn
from torch.nn import functional as F

import cige_fast as cige
from cige_fast.rl import combine_losses, random_crops, reward_loss

reward = cige.Reward(size="native")  # scores the crops as they are


class Enlarger(nn.Sequential):
    def __init__(self) -> None:
        super().__init__()
        for inputs in 3, 48, 48, 48, 48:
            self.extend([nn.Conv2d(inputs, 48, 3, padding=1), nn.ReLU()])
        self.extend([nn.Conv2d(48, 3 * 4 * 4, 3, padding=1), nn.PixelShuffle(4)])

    def forward(self, small: Tensor) -> Tensor:
        return F.interpolate(small, scale_factor=4, mode="bicubic") + super().forward(small - 0.5)

    def degrade(self, truth: Tensor) -> Tensor:
        return F.interpolate(truth, scale_factor=0.25, mode="bicubic", antialias=True)


def l1_plus_cige(output: Tensor, truth: Tensor) -> Tensor:
    perceptual = reward_loss(reward, output.clamp(0, 1), truth)
    return combine_losses(F.l1_loss(output, truth), perceptual, output)


def train(model: Enlarger, batches: Iterator[Tensor], loss: Callable, steps: int) -> None:
    optimizer = torch.optim.Adam(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 2e-3, steps, pct_start=0.1)
    for _ in range(steps):
        truth = next(batches)
        optimizer.zero_grad()
        loss(model(model.degrade(truth)), truth).backward()
        optimizer.step()
        schedule.step()


if __name__ == "__main__":
    steps = int(sys.argv[3]) if len(sys.argv) > 3 else 1000
    batches = random_crops(sys.argv[1], size=96, batch_size=8)
    trial = next(batches)
    model = Enlarger().to(memory_format=torch.channels_last)
    for loss, length in (F.l1_loss, 2 * steps), (l1_plus_cige, steps):
        train(model, batches, loss, length)
        scores = reward(model(model.degrade(trial)).clamp(0, 1), trial)
        print(f"after {length} steps of {loss.__name__}: CIGE {scores.mean():.3f}")
    save_model(model.to(memory_format=torch.contiguous_format), sys.argv[2])
