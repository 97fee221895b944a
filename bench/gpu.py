"""Times the Triton path beside its peers on one GPU: python -m bench.gpu --help.

The comparisons with peers use the VQ-VAE. The default reward is timed alone, and bench/speed.py
holds it against LPIPS.
"""

import argparse
import functools
import importlib.metadata
import importlib.util
import json
import statistics
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

import cige_fast as cige
from bench import gpu_tiles, workloads
from bench.report import DEFAULT_WORK
from bench.torch_peers import TokenScorer, eager_encoder, eager_lookup
from cige_fast.base import storage
from tests.inputs import codes_and_latents

Row = dict[str, Any]
Call = Callable[[], Tensor]
IMAGES = 256
BATCH_SIZES = 1, 32, IMAGES
WARM_UP_CALLS = 3
PACKAGES = "torch", "triton", "flash-kmeans", "flashlib"


class Way(NamedTuple):
    """One way to do some work, and how far its results may lie from the expected ones."""

    call: Call
    tolerance: float


def seconds(call: Call) -> float:
    """The median wall-clock time of a call and the wait for its result, Python included."""
    for _ in range(WARM_UP_CALLS):
        call()
    times: list[float] = []
    while len(times) < 5 or (sum(times) < 0.3 and len(times) < 300):
        torch.cuda.synchronize()
        start = time.perf_counter()
        call()
        torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def kmeans_peers(latents: Tensor, codes: Tensor) -> dict[str, Call]:
    """The installed k-means kernels. Their inputs and norms are prepared outside the timing."""
    peers: dict[str, Call] = {}
    for dtype, label in (torch.float16, "fp16"), (torch.bfloat16, "bf16"):
        x = latents.to(dtype)[None]
        c = codes.to(dtype)[None]
        x_sq = x.float().square().sum(2)
        c_sq = c.float().square().sum(2)
        if importlib.util.find_spec("flash_kmeans"):
            from flash_kmeans.assign_euclid_triton import euclid_assign_triton as assign

            peers[f"flash-kmeans {label}"] = functools.partial(assign, x, c, x_sq, c_sq=c_sq)
        if importlib.util.find_spec("flashlib"):
            from flashlib.primitives import kmeans

            peers[f"flashlib {label}"] = functools.partial(
                kmeans.euclid_assign_triton, x, c, c_sq=c_sq
            )
    return peers


def lookups(work: str, codes: Tensor, latents: Tensor, peers: dict[str, Call]) -> Iterator[Row]:
    """The rows of our lookup and its peers, each with the share of its codes that are wrong."""
    codebook = cige.Codebook(codes)
    exact = codebook.lookup(latents, "reference")
    for name, call in {"cige_fast": lambda: codebook.lookup(latents), **peers}.items():
        wrong = workloads.share_wrong(call().flatten(), exact, latents, codes)
        assert wrong <= (0 if name == "cige_fast" else 0.5), (work, name, wrong)
        yield {"work": work, "name": name, "seconds": seconds(call), "wrong": wrong}


def scores(work: str, expected: Tensor, ways: dict[str, Way]) -> Iterator[Row]:
    """A row for each way, once its results are checked."""
    for name, (call, tolerance) in ways.items():
        error = float((call() - expected).abs().max())
        assert error <= tolerance, (work, name, error)
        yield {"work": work, "name": name, "seconds": seconds(call), "error": error}


def graphed(call: Call) -> Call:
    """The same call, as the replay of a CUDA graph."""
    call()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = call()

    def replay() -> Tensor:
        graph.replay()
        return result

    return replay


def all_lookups(reward: cige.Reward, images: Tensor) -> Iterator[Row]:
    """The rows of the lookup in the VQ-VAE's codebook, and in Gaussian ones."""
    compiled = torch.compile(eager_lookup, dynamic=False)
    codes, latents = workloads.latents(reward.tokenizer, images)
    peers = {"eager": functools.partial(eager_lookup, latents, codes)}
    peers |= kmeans_peers(latents, codes)
    yield from lookups("lookup, trained 8192×64", codes, latents, peers)
    for size, dim in (8192, 64), (16384, 8), (16384, 256):
        on_cpu = codes_and_latents("gaussian", size, dim, IMAGES * 1024)
        codes, latents = (part.cuda() for part in on_cpu)
        peers = {"torch.compile": functools.partial(compiled, latents, codes)}
        yield from lookups(f"lookup, Gaussian {size}×{dim}", codes, latents, peers)
        torch.cuda.empty_cache()


def token_scoring(reward: cige.Reward, generated: Tensor, reference: Tensor) -> Iterator[Row]:
    """The rows of scoring the images' tokens."""
    tokens = reward.tokenize(generated), reward.tokenize(reference)
    scorer = TokenScorer(reward.index, "cuda")
    ours = functools.partial(cige.score_tokens, *tokens, reward.index, tf=reward.tf)
    calls: dict[str, Call] = {
        "cige_fast": ours,
        "cige_fast, CUDA graph": graphed(ours),
        "eager, sorting": lambda: scorer.by_sorting(*tokens),
        "torch.compile, sorting": functools.partial(torch.compile(scorer.by_sorting), *tokens),
        "torch.compile, all pairs": functools.partial(torch.compile(scorer.by_comparing), *tokens),
    }
    checked = {name: Way(call, 1e-5) for name, call in calls.items()}
    yield from scores("token scoring, 256 pairs", ours(backend="reference"), checked)


def nearest_codes(reward: cige.Reward, images: Tensor) -> Iterator[Row]:
    """The rows of finding the 16 codes nearest to each of the images' latents."""
    codes, latents = workloads.latents(reward.tokenizer, images)
    squares = codes.square().sum(1)

    def ours(backend: str = "auto") -> Tensor:
        return reward.tokenizer.codebook.nearest(latents, 16, backend).squared_distances

    def eager() -> Tensor:
        least = torch.addmm(squares, latents, codes.T, alpha=-2).topk(16, largest=False)[0]
        return least + latents.square().sum(1, keepdim=True)

    ways = {"cige_fast": Way(ours, 1e-4), "eager": Way(eager, 0.1)}
    yield from scores(f"nearest 16 codes, {len(images)} images", ours("cpp"), ways)


def pairs_of(images: Tensor) -> str:
    """How the rows name a batch of that many pairs."""
    return "1 pair" if len(images) == 1 else f"{len(images)} pairs"


def default_rewards(reward: cige.Reward, generated: Tensor, reference: Tensor) -> Iterator[Row]:
    """The rows of the default reward, whose tokens must be the CPU's."""
    call = functools.partial(reward, generated, reference)
    ways = {"cige_fast": Way(call, 1e-5), "cige_fast, CUDA graph": Way(graphed(call), 1e-5)}
    expected = reward(generated.cpu(), reference.cpu()).cuda()
    yield from scores(DEFAULT_WORK + pairs_of(generated), expected, ways)


def rewards(reward: cige.Reward, generated: Tensor, reference: Tensor) -> Iterator[Row]:
    """The rows of the whole reward with the VQ-VAE."""
    encode = eager_encoder(reward.tokenizer, "cuda")
    scorer = TokenScorer(reward.index, "cuda")
    codes = reward.tokenizer.weights["codebook"].cuda()
    rough = workloads.paper_reward(reward.tokenizer, precision="bf16")
    tokens = reward.tokenize(reference)

    def eager() -> Tensor:  # with PyTorch's default, TF32 convolutions
        grids = (
            eager_lookup(encode(x).flatten(0, 2), codes).view(-1, 32, 32)
            for x in (generated, reference)
        )
        return scorer.by_sorting(*grids)

    # A token that rounding flips moves a score by about 0.001.
    ways = {
        "cige_fast": Way(lambda: reward(generated, reference), 5e-3),
        "cige_fast, CUDA graph": Way(graphed(lambda: reward(generated, reference)), 5e-3),
        "cige_fast, tokenised references": Way(lambda: reward(generated, tokens), 5e-3),
        "cige_fast, bf16": Way(lambda: rough(generated, reference), 0.2),
        "eager": Way(eager, 0.1),
    }
    expected = workloads.paper_reward(reward.tokenizer, backend="reference")(generated, reference)
    yield from scores(f"images to rewards, {pairs_of(generated)}", expected, ways)


def ceilings() -> Row:
    """What this GPU reaches in a large fp16 product, and in a large copy."""
    matrix = torch.randn(8192, 8192, device="cuda").half()
    block = torch.rand(2**28, device="cuda")
    return {
        "fp16_flops": 2 * 8192**3 / seconds(lambda: matrix @ matrix),
        "bytes_per_second": 2 * block.nbytes / seconds(block.clone),
    }


def all_rows(
    default: cige.Reward, paper: cige.Reward, generated: Tensor, reference: Tensor
) -> Iterator[Row]:
    """Every comparison's rows, each measured when it is asked for."""
    for count in BATCH_SIZES:
        yield from default_rewards(default, generated[:count], reference[:count])
    yield from all_lookups(paper, reference)
    yield from token_scoring(paper, generated, reference)
    for count in BATCH_SIZES:
        yield from rewards(paper, generated[:count], reference[:count])
    yield from nearest_codes(paper, reference[:32])


def versions() -> dict[str, str]:
    """The version of each of PACKAGES that is installed."""
    installed = {
        found.name.replace("_", "-"): found.version for found in importlib.metadata.distributions()
    }
    return {name: installed[name] for name in PACKAGES if name in installed}


def main() -> None:
    """Checks and times everything, prints each row, and stores them all."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--photos", metavar="FOLDER", help=workloads.PHOTOS_HELP)
    parser.add_argument(
        "--output",
        type=Path,
        default=Path("bench/results/gpu.json"),
        help="the JSON file to write; default: %(default)s",
    )
    args = parser.parse_args()
    torch.backends.cudnn.benchmark = True
    generated, reference = (images.cuda() for images in workloads.pairs(args.photos, IMAGES))
    start = time.perf_counter()
    default = cige.Reward()
    default(generated, reference)
    first_call_seconds = time.perf_counter() - start
    paper = workloads.paper_reward()
    results = {
        "first_call_seconds": first_call_seconds,
        "gpu": torch.cuda.get_device_name(),
        "versions": versions(),
        "signature": paper.signature,
        "default_signature": default.signature,
        "ceilings": ceilings(),
        "rows": [],
    }
    print(results, flush=True)
    for row in all_rows(default, paper, generated, reference):
        results["rows"].append(row)
        quality = f"{row['wrong']:.3%} wrong" if "wrong" in row else f"error {row['error']:.1e}"
        milliseconds = 1e3 * row["seconds"]
        print(f"{row['work']:<30}{row['name']:<33}{milliseconds:9.3f} ms  {quality}", flush=True)
    results["tiles"] = [
        *gpu_tiles.default_kernels(default, reference),
        *gpu_tiles.sweep(paper, generated, reference),
    ]
    args.output.parent.mkdir(parents=True, exist_ok=True)
    with storage.replacing(args.output) as temporary:
        temporary.write_text(json.dumps(results, indent=1, ensure_ascii=False) + "\n")


if __name__ == "__main__":
    main()
