"""How well CIGE and its peers agree with people, against the time that each takes for a pair.

`measure` and `time` each update their part of bench/results/agreement.json. Every step then redraws
docs/results/agreement.png and prints the table. LPIPS and DISTS need torchvision.
"""

import argparse
import importlib.metadata
import json
import statistics
import time
from pathlib import Path
from typing import Any

import cpuinfo
import torch
from torch import Tensor

import cige_fast as cige
from bench import agreement_peers, agreement_report, perceptual_peers
from bench.perceptual_peers import Peer
from cige_fast.base import storage
from cige_fast.cli.demo import sample_photos
from cige_fast.data import damage
from cige_fast.studies import people
from cige_fast.studies.judgements import read_sets

ROOT = Path(__file__).parent.parent
# Each metric, with the packages whose versions its figures depend on.
PACKAGES = {
    "cige": [],
    "cige-paper": [],
    "psnr": [],
    "ssim": ["scikit-image"],
    "lpips": ["lpips", "torchvision"],
    "dists": ["DISTS-pytorch", "torchvision"],
    "dinov2": ["transformers"],
}
REWARDS = {"cige": {}, "cige-paper": {"tokenizer": "vqvae", "tf": "count"}}
BATCHES = 1, 4, 16  # each metric is timed at all of these, and its best counts
SECONDS = 0.7  # for each batch size
LEAST_ROUNDS = 3
LONGEST_CALL = 1.0  # seconds; a batch that would take longer is left out


def make_similarity(name: str, args: argparse.Namespace) -> people.Similarity:
    """A metric in the form that the study takes."""
    if name in REWARDS:
        return people.cige_similarity(cige.Reward(**REWARDS[name]))
    if name == "lpips":
        network = perceptual_peers.lpips_network(args.alexnet)
        over_set = agreement_peers.lpips_over_set(network)
        peer = perceptual_peers.lpips_peer(network)
    elif name == "dists":
        network = perceptual_peers.dists_network(args.vgg)
        over_set = agreement_peers.dists_over_set(network)
        peer = perceptual_peers.dists_peer(network)
    elif name == "dinov2":
        embed = perceptual_peers.dino_embedding()
        over_set = agreement_peers.dino_over_set(embed)
        peer = perceptual_peers.dino_peer(embed)
    else:
        peer = make_timed(name)
        over_set = agreement_peers.pair_by_pair(peer)
    return agreement_peers.checked(over_set, peer)


def make_timed(name: str) -> Peer:
    """A metric as its users call it. LPIPS and DISTS take as long with random weights."""
    if name in REWARDS:
        return cige.Reward(**REWARDS[name])
    if name == "lpips":
        return perceptual_peers.lpips_peer(perceptual_peers.lpips_network(random=True))
    if name == "dists":
        return perceptual_peers.dists_peer(perceptual_peers.dists_network(random=True))
    if name == "dinov2":
        return perceptual_peers.dino_peer(perceptual_peers.dino_embedding())
    return {"psnr": perceptual_peers.psnr, "ssim": perceptual_peers.ssim}[name]


def median_seconds(peer: Peer, generated: Tensor, reference: Tensor) -> float:
    """The median time of a call, after one that warms up."""
    peer(generated, reference)
    times: list[float] = []
    while len(times) < LEAST_ROUNDS or sum(times) < SECONDS:
        start = time.perf_counter()
        peer(generated, reference)
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def best_time(peer: Peer) -> dict[str, Any]:
    """The time for a pair of 256 px images, both encoded anew, at the best batch size."""
    photos = sample_photos()
    per_pair: dict[int, float] = {}
    for batch in BATCHES:
        if batch * min(per_pair.values(), default=0) > LONGEST_CALL:
            break
        clean = photos[[number % len(photos) for number in range(batch)]]
        reference = torch.from_numpy(clean).permute(0, 3, 1, 2) / 255
        generated = torch.from_numpy(damage.blur(clean, 2)).permute(0, 3, 1, 2) / 255
        per_pair[batch] = median_seconds(peer, generated, reference) / batch
    best = min(per_pair, key=per_pair.__getitem__)
    return {"seconds": per_pair[best], "batch": best, "threads": torch.get_num_threads()}


def provenance(name: str) -> dict[str, Any]:
    """The hardware and the versions behind a metric's figures."""
    packages = ["torch", *PACKAGES[name]]
    found = {
        "cpu": cpuinfo.get_cpu_info()["brand_raw"],
        "versions": {package: importlib.metadata.version(package) for package in packages},
    }
    if name in REWARDS:
        found["signature"] = cige.Reward(**REWARDS[name]).signature
    return found


def read_results(path: Path) -> dict[str, Any]:
    """By metric: its "agreement" and its "time", as far as they have been measured."""
    return json.loads(path.read_text()) if path.exists() else {}


def record(path: Path, name: str, part: str, figures: dict[str, Any]) -> None:
    """Replaces one part of one metric's results, and keeps all else in the file."""
    entry = figures | provenance(name)
    results = read_results(path)
    results.setdefault(name, {})[part] = entry
    ordered = {metric: results[metric] for metric in PACKAGES if metric in results}
    with storage.replacing(path) as temporary:
        temporary.write_text(json.dumps(ordered, indent=1) + "\n")


def parse(argv: list[str] | None) -> argparse.Namespace:
    """The command line, checked."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "step",
        choices=["measure", "time", "report"],
        help="measure the agreement, time the metrics, or only redraw and print the results",
    )
    parser.add_argument("--data", metavar="FOLDER", help="the judged sets, for the step measure")
    parser.add_argument(
        "--only",
        metavar="NAME",
        nargs="+",
        choices=PACKAGES,
        default=list(PACKAGES),
        help="the metrics to measure or time, out of %(choices)s; default: all",
    )
    for option, network in ("--alexnet", "AlexNet, for LPIPS"), ("--vgg", "VGG-16, for DISTS"):
        parser.add_argument(
            option,
            metavar="FILE",
            type=Path,
            help=f"the weights of torchvision's {network}; default: torchvision downloads them",
        )
    parser.add_argument(
        "--results",
        metavar="FILE",
        type=Path,
        default=ROOT / "bench/results/agreement.json",
        help="the results to update; default: bench/results/agreement.json",
    )
    parser.add_argument(
        "--plot",
        metavar="FILE",
        type=Path,
        default=ROOT / "docs/results/agreement.png",
        help="the plot to draw; default: docs/results/agreement.png",
    )
    args = parser.parse_args(argv)
    if args.step == "measure" and args.data is None:
        parser.error("the step measure needs --data")
    return args


def main(argv: list[str] | None = None) -> None:
    """Runs one step, and reports all that the results then hold."""
    args = parse(argv)
    if args.step == "measure":
        sets = read_sets([args.data])
        for name in args.only:
            found = people.measure(sets, make_similarity(name, args))
            record(args.results, name, "agreement", found)
    elif args.step == "time":
        for name in args.only:
            record(args.results, name, "time", best_time(make_timed(name)))
    results = read_results(args.results)
    agreement_report.plot(results, args.plot)
    print(agreement_report.table(results))


if __name__ == "__main__":
    main()
