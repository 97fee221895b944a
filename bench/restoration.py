"""CIGE as a perceptual loss, beside a pixel loss alone and LPIPS, as judged by DISTS.

For each seed a network is trained on its pixel loss, and copies of it go on with each arm's loss,
on the same crops. This rewrites bench/results/restoration.json, docs/results/restoration.png and
the tables of docs/results/training.md. LPIPS and DISTS need torchvision.
"""

import argparse
import copy
import importlib.metadata
import json
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from bench import agreement_peers, perceptual_peers, restoration_report, workloads
from cige_fast.base import storage
from cige_fast.cli.demo import sample_photos
from cige_fast.rl import combine_losses, random_crops, reward_loss
from cige_fast.rl.pattern import without_pattern
from cige_fast.rl.recipes import SHARE
from examples import enlarger

ROOT = Path(__file__).parent.parent
CROP = 96
BATCH = 8
NOISE = 0.1  # the deviation of the denoiser's noise, as a share of the range
MOST_LOSS = 0.5  # decibels below the pixel loss alone, for a weight of LPIPS to count
OWN = "pixel loss alone"
Loss = Callable[[Tensor, Tensor], Tensor]
Figures = dict[str, float]
Models = dict[str, nn.Module]  # by arm


class Denoiser(nn.Sequential):
    """A small network that removes Gaussian noise, with the methods of `enlarger.Enlarger`."""

    def __init__(self) -> None:
        super().__init__(nn.PixelUnshuffle(2))
        for inputs in 12, 32, 32, 32:
            self.extend([nn.Conv2d(inputs, 32, 3, padding=1), nn.GELU()])
        self.extend([nn.Conv2d(32, 12, 3, padding=1), nn.PixelShuffle(2)])

    def forward(self, noisy: Tensor) -> Tensor:
        return noisy + super().forward(4 * (noisy - 0.5)) / 4

    def degrade(self, truth: Tensor) -> Tensor:
        return truth + NOISE * torch.randn_like(truth)


class Job(NamedTuple):
    """A network to train, its own loss, and the weights that LPIPS is tried at."""

    network: type[nn.Module]
    own: Loss
    lpips_weights: tuple[float, ...]


JOBS = {
    "enlarger": Job(enlarger.Enlarger, F.l1_loss, (0.03, 0.1, 0.3)),
    "denoiser": Job(Denoiser, F.mse_loss, ()),
}


def _as_unit(photos: np.ndarray) -> Tensor:
    return torch.from_numpy(photos).permute(0, 3, 1, 2) / 255


@torch.no_grad()
def restored(model: Any, truth: Tensor) -> Tensor:
    """The model's outputs, rounded to 8 bits. Every model gets the same noise."""
    torch.manual_seed(0)
    outputs = torch.cat([model(model.degrade(some)) for some in truth.split(BATCH)])
    return (255 * outputs.clamp(0, 1)).round() / 255


class Judges:
    """Scores restored photos against the held-out ones."""

    def __init__(self, args: argparse.Namespace) -> None:
        self.truth = _as_unit(workloads.photos(args.heldout, args.count))
        self.lpips = perceptual_peers.lpips_network(args.alexnet)
        self.dists = perceptual_peers.dists_network(args.vgg)

    @torch.inference_mode()
    def __call__(self, models: Models) -> dict[str, Figures]:
        """Each arm's figures. DISTS computes a photo's features once for all the arms."""
        outputs = {arm: restored(model, self.truth) for arm, model in models.items()}
        over_set = agreement_peers.dists_over_set(self.dists)
        pairs = torch.tensor([[arm, len(outputs)] for arm in range(len(outputs))])
        by_photo = zip(*outputs.values(), self.truth, strict=True)
        dists = -torch.stack([over_set(torch.stack(images), pairs) for images in by_photo])
        first = next(iter(outputs.values()))
        expected = -perceptual_peers.dists_peer(self.dists)(first[:1], self.truth[:1])
        torch.testing.assert_close(dists[0, :1], expected, rtol=0, atol=1e-4, check_dtype=False)
        return {
            arm: {"dists": float(column.mean()), **self._other_figures(images)}
            for (arm, images), column in zip(outputs.items(), dists.T, strict=True)
        }

    def _other_figures(self, images: Tensor) -> Figures:
        lpips = perceptual_peers.lpips_peer(self.lpips)
        batches = zip(images.split(BATCH), self.truth.split(BATCH), strict=True)
        error = (images - self.truth).mean(0, keepdim=True)
        return {
            "psnr": float(perceptual_peers.psnr(images, self.truth).mean()),
            "lpips": -float(torch.cat([lpips(*batch) for batch in batches]).mean()),
            "cige": float(enlarger.reward(images, self.truth).mean()),
            "grid": 255 * float((error - without_pattern(error)).square().mean().sqrt()),
        }


def with_cige(own: Loss) -> Loss:
    """`own` plus CIGE at the default share."""

    def loss(output: Tensor, truth: Tensor) -> Tensor:
        perceptual = reward_loss(enlarger.reward, output.clamp(0, 1), truth)
        return combine_losses(own(output, truth), perceptual, output)

    return loss


def with_lpips(own: Loss, network: nn.Module, weight: float) -> Loss:
    """`own` plus LPIPS at that weight."""

    def loss(output: Tensor, truth: Tensor) -> Tensor:
        pair = map(perceptual_peers.channels_last, (output, truth))
        return own(output, truth) + weight * network(*pair, normalize=True).mean()

    return loss


def train_arms(job: Job, arms: Mapping[str, Loss], seed: int, args: argparse.Namespace) -> Models:
    """One seed's models."""
    print(f"seed {seed}: {', '.join(arms)}", file=sys.stderr)
    torch.manual_seed(seed)
    start = job.network().to(memory_format=torch.channels_last)
    enlarger.train(start, random_crops(args.photos, CROP, BATCH, 2 * seed), job.own, 2 * args.steps)
    models = {arm: copy.deepcopy(start) for arm in arms}
    for arm, loss in arms.items():
        batches = random_crops(args.photos, CROP, BATCH, 2 * seed + 1)
        torch.manual_seed(seed)
        enlarger.train(models[arm], batches, loss, args.steps)
    return models


def run_job(job: Job, judges: Judges, args: argparse.Namespace) -> tuple[dict, Models]:
    """Each arm's figures by seed, and the first seed's models.

    The first seed tries LPIPS at every weight, and the others only at the best of them.
    """
    arms = {OWN: job.own, f"plus CIGE, share {SHARE:g}": with_cige(job.own)}
    rivals = {
        f"plus {weight:g} LPIPS": with_lpips(job.own, judges.lpips, weight)
        for weight in job.lpips_weights
    }
    models = train_arms(job, arms | rivals, 0, args)
    first = judges(models)
    if rivals:
        least_psnr = first[OWN]["psnr"] - MOST_LOSS
        best = min(rivals, key=lambda arm: (first[arm]["psnr"] < least_psnr, first[arm]["dists"]))
        arms[best] = rivals[best]
    runs = {arm: [found] for arm, found in first.items()}
    for seed in range(1, args.seeds):
        for arm, found in judges(train_arms(job, arms, seed, args)).items():
            runs[arm].append(found)
    return runs, {arm: models[arm] for arm in arms}


def draw(models: Models) -> None:
    """Shows the models on scikit-image's photos, which may be published."""
    truth = _as_unit(sample_photos())
    pictures = {arm: restored(model, truth) for arm, model in models.items()}
    restoration_report.draw(pictures | {"truth": truth})


def main() -> None:
    """Trains and judges every arm, and writes the results."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--photos", metavar="FOLDER", required=True, help="the training photos")
    parser.add_argument("--heldout", metavar="FOLDER", required=True, help="the photos to judge on")
    parser.add_argument("--count", type=int, default=100, help="how many of those are used")
    parser.add_argument("--steps", type=int, default=1000, help="the steps that each arm takes")
    parser.add_argument("--seeds", type=int, default=3, help="how often each arm is trained")
    parser.add_argument("--alexnet", type=Path, help="a file of AlexNet; default: torchvision's")
    parser.add_argument("--vgg", type=Path, help="a file of VGG-16; default: torchvision's")
    args = parser.parse_args()

    judges = Judges(args)
    results: dict[str, Any] = {
        "signature": enlarger.reward.signature,
        "settings": {"count": args.count, "steps": args.steps, "threads": torch.get_num_threads()},
        "versions": {
            name: importlib.metadata.version(name) for name in ("torch", "lpips", "DISTS-pytorch")
        },
        "jobs": {},
    }
    models = {}
    for name, job in JOBS.items():
        results["jobs"][name], models[name] = run_job(job, judges, args)
    with storage.replacing(ROOT / "bench/results/restoration.json") as temporary:
        temporary.write_text(json.dumps(results, indent=1) + "\n")
    draw(models["enlarger"])
    restoration_report.write_tables(results)


if __name__ == "__main__":
    main()
