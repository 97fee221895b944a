"""The reward's share of a fine-tuning step, with the paper's ImageNet-64 network and batch."""

import argparse
import json
import statistics
import time
from collections.abc import Callable

import torch
from torch.nn import functional as F

from bench import workloads
from cige_fast.rl import reward_loss
from cige_fast.rl.model import Denoiser
from cige_fast.rl.objectives import Batch, Consistency
from cige_fast.rl.recipes import NETWORKS, PRESETS, GeneratorRecipe


def main(folder: str | None, device: torch.device, parts: int) -> None:
    """Prints the seconds of the network's step and of the reward's loss, as JSON."""

    def seconds(work: Callable[[], object]) -> float:
        start = time.perf_counter()
        work()
        torch.empty(1, device=device).cpu()  # waits for a GPU
        return time.perf_counter() - start

    count = PRESETS["imagenet64"]["batch_size"]
    photos = torch.from_numpy(workloads.photos(folder, count)).permute(0, 3, 1, 2).to(device)
    real = F.avg_pool2d(photos / 127.5 - 1, 4)
    classes = [str(number) for number in range(1000)]
    model = Denoiser.new(NETWORKS["imagenet64"], is_teacher=False, seed=0, classes=classes)
    model.to(device, memory_format=torch.channels_last)
    # With no teacher the step is at its cheapest, and so the reward's share at its largest.
    objective = Consistency(model, teacher=None, recipe=GeneratorRecipe())
    optimizer = torch.optim.Adam(model.parameters(), 8e-6, fused=True)
    reward = workloads.paper_reward(value_range=(-1, 1))
    generator = torch.Generator(device)

    def network(batches: list[torch.Tensor]) -> None:
        for images in batches:
            labels = torch.zeros(len(images), dtype=torch.int64, device=device)
            with torch.autocast(device.type, torch.bfloat16):
                loss = objective.loss(Batch(images, labels, generator, progress=0, report=None))
            loss.backward()
        optimizer.step()
        objective.after_step(0)

    def rewarding() -> None:
        for images in real.chunk(parts):
            denoised = (images + 0.1 * torch.randn_like(images)).clamp(-1, 1).requires_grad_()
            reward_loss(reward, denoised, images, baseline="batch").backward()

    network(real.chunk(parts)[:1])
    step = seconds(lambda: network(real.chunk(parts)))
    ours = statistics.median(seconds(rewarding) for _ in range(5))
    print(
        json.dumps({"network_seconds": step, "reward_seconds": ours, "share": ours / (step + ours)})
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--photos", metavar="FOLDER", help=workloads.PHOTOS_HELP)
    parser.add_argument(
        "--device", type=torch.device, default="cpu", help="where to work; default: cpu"
    )
    parser.add_argument(
        "--accumulation",
        type=int,
        default=8,
        help="the parts in which a batch is taken; default: 8",
    )
    args = parser.parse_args()
    main(args.photos, args.device, args.accumulation)
