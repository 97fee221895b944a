"""`cige demo`."""

import argparse
import time

import numpy as np
import torch
from PIL import Image

from cige_fast.base.extras import require
from cige_fast.data import damage
from cige_fast.ops.backend import choose, cpp
from cige_fast.reward import Reward

PHOTOS = "astronaut", "chelsea", "coffee", "rocket"  # these come inside scikit-image's wheel


def sample_photos() -> np.ndarray:
    """uint8 [4, 256, 256, 3]."""
    data = require("skimage.data", "demo")
    return np.stack(
        [np.asarray(Image.fromarray(getattr(data, name)()).resize((256, 256))) for name in PHOTOS]
    )


def run(args: argparse.Namespace) -> None:
    photos, reward = sample_photos(), Reward(device=args.device)
    copies = {
        "unchanged": photos,
        "JPEG, quality 90": damage.jpeg(photos, 90),
        "shifted 1 px": damage.shift(photos, 1),
        "blur, sigma 2": damage.blur(photos, 2),
        "blur, sigma 4": damage.blur(photos, 4),
        "salt and pepper 10%": damage.salt_and_pepper(photos, 0.1),
        "noise 25%": damage.noise(photos, 0.25),
        "another photo": np.roll(photos, 1, axis=0),
    }
    print(" " * 20 + "".join(f"{name:>11}" for name in PHOTOS))
    for name, copy in copies.items():
        print(f"{name:<20}" + "".join(f"{score:11.3f}" for score in reward(copy, photos).tolist()))

    generated = torch.from_numpy(np.concatenate(list(copies.values()))).to(args.device)
    reference = torch.from_numpy(np.concatenate([photos] * len(copies))).to(args.device)
    reward(generated, reference)
    start, rounds = time.perf_counter(), 10
    for _ in range(rounds):
        reward(generated, reference)
    rate = rounds * len(generated) / (time.perf_counter() - start)
    backend = choose("auto", args.device)
    where = (
        f"{cpp().variant()}, {torch.get_num_threads()} threads" if backend == "cpp" else args.device
    )
    print(f"\nback end: {backend} ({where}); {rate:,.0f} pairs/s from 256 px images to scores")
    print(reward.signature)
