"""The bias and variance of each estimator of `reward_loss`, and what each does to noisy pixels."""

import argparse

import torch

import cige_fast as cige
from bench import workloads
from bench.report import figure, table
from cige_fast.rl import reward_loss
from tests.enumerable import Problem, gradients

CASES = [
    {"estimator": estimator, "baseline": baseline}
    for estimator in ("credit", "tokens", "pixels")
    for baseline in ("leave-one-out", "batch")
]


def compare(found: torch.Tensor, truths: torch.Tensor) -> list[str]:
    """`truths` are two independent unbiased estimates, so their product has no noise in it."""
    mean, variance = found.mean(0), found.var(0).sum()
    ours, theirs = mean @ mean - variance / len(found), truths[0] @ truths[1]
    shared = mean @ truths.mean(0)
    return [
        f"{shared / (ours * theirs).sqrt():.2f}",
        f"{shared / theirs:.2f}",
        figure(float(variance / ours)),
    ]


def gain(reward: cige.Reward, noisy: torch.Tensor, tokens: torch.Tensor, options: dict) -> str:
    pixels = noisy.clone().requires_grad_()
    optimizer = torch.optim.Adam([pixels], 0.01)
    for _ in range(100):
        optimizer.zero_grad()
        reward_loss(reward, pixels, tokens, **options).backward()
        optimizer.step()
        pixels.data.clamp_(0, 1)
    return f"{reward(noisy, tokens).mean():.3f} → {reward(pixels, tokens).mean():.3f}"


def main(folder: str | None) -> None:
    torch.manual_seed(0)
    figures, rows = ["cosine", "slope", "variance"], []
    for options in CASES:
        problem = Problem((3, 4), 2 if options["estimator"] == "pixels" else 3, beta=0.5)
        exact = problem.exact(options["estimator"]).expand(2, -1)
        rows.append([*options.values(), *compare(problem.estimates(3000, **options), exact)])
    print(table(["estimator", "baseline", *figures], rows), end="\n\n")

    reward, rows = cige.Reward(), []
    clean = torch.from_numpy(workloads.photos(folder, 4)).permute(0, 3, 1, 2) / 255
    noisy, tokens = (clean + 0.25 * torch.randn_like(clean)).clamp(0, 1), reward.tokenize(clean)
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
    print(table(["estimator", "baseline", *figures, "CIGE in 100 steps"], rows))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--photos", metavar="FOLDER", help="default: scikit-image's samples")
    main(parser.parse_args().photos)
