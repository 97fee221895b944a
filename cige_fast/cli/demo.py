"""`cige demo`."""

import argparse
import time

import numpy as np
import torch
from PIL import Image

from cige_fast.base.extras import require
from cige_fast.data import damage
from cige_fast.ops.backend import choose, cpp
from cige_fast.report.tables import table
from cige_fast.reward import Reward

PHOTOS = "astronaut", "chelsea", "coffee", "rocket"  # these come inside scikit-image's wheel
TIMED_CALLS = 10


def sample_photos() -> np.ndarray:
    """uint8 [4, 256, 256, 3]."""
    data = require("skimage.data", "demo")
    return np.stack(
        [np.asarray(Image.fromarray(getattr(data, name)()).resize((256, 256))) for name in PHOTOS]
    )


def run(args: argparse.Namespace) -> None:
    """Prints the scores of changed copies beside their PSNR, and then the speed."""
    photos = sample_photos()
    reward = Reward(device=args.device)
    rows = []
    for name, (copies, originals) in _pairs(photos).items():
        scores = reward(copies, originals).tolist()
        squared_error = np.mean((copies.astype(np.float32) - originals) ** 2, (1, 2, 3))
        psnr = np.mean(10 * np.log10(255**2 / squared_error))
        rows.append([name, *(f"{score:.2f}" for score in scores), f"{psnr:.0f} dB"])
    print("People overlook the first five changes, and object to the rest. PSNR mixes them up.\n")
    print(table(["CIGE of", *PHOTOS, "PSNR"], rows))
    print("\ndocs/results/agreement.md compares CIGE, LPIPS and DISTS on people's judgements.")
    backend = choose("auto", args.device)
    threads = torch.get_num_threads()
    where = f"{cpp().variant()}, {threads} threads" if backend == "cpp" else args.device
    rate = _pairs_a_second(reward, photos, args.device)
    print(f"\nback end: {backend} ({where}); {rate:,.0f} pairs/s from 256 px images to scores")
    print(reward.signature)


def _pairs(photos: np.ndarray) -> dict[str, tuple[np.ndarray, np.ndarray]]:
    """Changed copies and their originals, by the name of the change."""
    on_white = damage.on_backdrop(photos, 255)
    return {
        "JPEG, quality 90": (damage.jpeg(photos, 90), photos),
        "15 levels brighter": (damage.brightness(photos, offset=15), photos),
        "shifted 4 px": (damage.shift(photos, 4), photos),
        "1% cropped": (damage.crop(photos, 0.01), photos),
        "on a greyer white": (damage.on_backdrop(photos, 240), on_white),
        "enlarged 4x": (damage.pixelate(photos, 4), photos),
        "blur, sigma 2": (damage.blur(photos, 2), photos),
        "blur, sigma 4": (damage.blur(photos, 4), photos),
        "salt and pepper 10%": (damage.salt_and_pepper(photos, 0.1), photos),
        "another photo": (np.roll(photos, 1, axis=0), photos),
        "another, both on white": (np.roll(on_white, 1, axis=0), on_white),
    }


def _pairs_a_second(reward: Reward, photos: np.ndarray, device: torch.device) -> float:
    reference = torch.from_numpy(np.concatenate([photos] * 8)).to(device)
    generated = reference.roll(1, 2)
    reward(generated, reference)
    start = time.perf_counter()
    for _ in range(TIMED_CALLS):
        reward(generated, reference)
    return TIMED_CALLS * len(generated) / (time.perf_counter() - start)
