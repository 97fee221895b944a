"""The bias and variance of each estimator of `reward_loss`, and what each does to noisy pixels."""

import argparse

import torch

import cige_fast as cige
from bench import workloads
from bench.report import figure
from cige_fast.report.tables import markdown
from cige_fast.rl import reward_loss
from tests.enumerable import Problem, gradients

CASES = [
    {"estimator": estimator, "baseline": baseline}
    for estimator in ("credit", "tokens", "pixels")
    for baseline in ("leave-one-out", "batch")
]
FIGURES = "cosine", "slope", "variance"


def compare(found: torch.Tensor, truths: torch.Tensor) -> list[str]:
    """The FIGURES of [count, pixels] estimates of a gradient.

    `truths` are two independent unbiased estimates, so their product has no noise in it.
    """
    mean = found.mean(0)
    variance = found.var(0).sum()
    our_square = mean @ mean - variance / len(found)
    true_square = truths[0] @ truths[1]
    shared = mean @ truths.mean(0)
    return [
        f"{shared / (our_square * true_square).sqrt():.2f}",
        f"{shared / true_square:.2f}",
        figure(float(variance / our_square)),
    ]


def gain(reward: cige.Reward, noisy: torch.Tensor, tokens: torch.Tensor, options: dict) -> str:
    """The score of noisy pixels before and after 100 steps on the loss with those options."""
    pixels = noisy.clone().requires_grad_()
    optimizer = torch.optim.Adam([pixels], 0.01)
    for _ in range(100):
        optimizer.zero_grad()
        reward_loss(reward, pixels, tokens, **options).backward()
        optimizer.step()
        pixels.data.clamp_(0, 1)
    return f"{reward(noisy, tokens).mean():.3f} → {reward(pixels, tokens).mean():.3f}"


def main(folder: str | None) -> None:
    """Prints a table for a problem whose gradient is known exactly, and one for photos."""
    torch.manual_seed(0)
    rows = []
    for options in CASES:
        codes = 2 if options["estimator"] == "pixels" else 3
        problem = Problem((3, 4), codes, beta=0.5, tf="count")
        exact = problem.exact(options["estimator"]).expand(2, -1)
        rows.append([*options.values(), *compare(problem.estimates(3000, **options), exact)])
    print(markdown(["estimator", "baseline", *FIGURES], rows), end="\n\n")

    reward = workloads.paper_reward()
    rows = []
    clean = torch.from_numpy(workloads.photos(folder, 4)).permute(0, 3, 1, 2) / 255
    noisy = (clean + 0.25 * torch.randn_like(clean)).clamp(0, 1)
    tokens = reward.tokenize(clean)
    plain = gradients(reward, noisy, tokens, 120, seed=1, estimator="tokens", samples=1024)
    truths = plain.unflatten(0, (2, -1)).mean(1)
    for options in CASES:
        cells = ["", "", ""]
        if options["estimator"] != "pixels":
            found = gradients(reward, noisy, tokens, 60, **options)
            cells = compare(found, truths)
            if options["estimator"] == "tokens":  # its own mean is lost in its noise
                cells = ["", "", figure(float(found.var(0).sum() / (truths[0] @ truths[1])))]
        rows.append([*options.values(), *cells, gain(reward, noisy, tokens, options)])
    print(markdown(["estimator", "baseline", *FIGURES, "CIGE in 100 steps"], rows))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--photos", metavar="FOLDER", help=workloads.PHOTOS_HELP)
    main(parser.parse_args().photos)
