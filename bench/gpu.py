"""Times the Triton path beside its peers on one GPU: python -m bench.gpu --help."""

import argparse
import functools
import importlib.metadata
import importlib.util
import json
import statistics
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import cige_fast as cige
from bench import gpu_tiles, workloads
from bench.torch_peers import TokenScorer, eager_encoder, eager_lookup
from cige_fast.ops.nearest import nearest
from tests.inputs import codes_and_latents

Row = dict[str, Any]
Call = Callable[[], Tensor]
IMAGES = 256


def seconds(call: Call) -> float:
    """The median wall-clock time of a call and the wait for its result, Python included."""
    times: list[float] = []
    while len(times) < 8 or (sum(times[3:]) < 0.3 and len(times) < 300):
        torch.cuda.synchronize()
        start = time.perf_counter()
        call()
        torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return statistics.median(times[3:])


def kmeans_peers(latents: Tensor, codes: Tensor) -> dict[str, Call]:
    """The installed ones. Their inputs are converted, and their norms taken, outside the timing."""
    peers: dict[str, Call] = {}
    for dtype, label in (torch.float16, "fp16"), (torch.bfloat16, "bf16"):
        x, c = latents.to(dtype)[None], codes.to(dtype)[None]
        x_sq, c_sq = x.float().square().sum(2), c.float().square().sum(2)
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
    codebook = cige.Codebook(codes)
    exact = codebook.lookup(latents, "reference")
    for name, call in {"cige_fast": lambda: codebook.lookup(latents), **peers}.items():
        wrong = workloads.share_wrong(call().flatten(), exact, latents, codes)
        assert wrong <= (0 if name == "cige_fast" else 0.5), (work, name, wrong)
        yield {"work": work, "name": name, "seconds": seconds(call), "wrong": wrong}


def scores(work: str, expected: Tensor, calls: dict[str, tuple[Call, float]]) -> Iterator[Row]:
    for name, (call, tolerance) in calls.items():
        error = float((call() - expected).abs().max())
        assert error <= tolerance, (work, name, error)
        yield {"work": work, "name": name, "seconds": seconds(call), "error": error}


def graphed(call: Call) -> Call:
    call()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = call()

    def replay() -> Tensor:
        graph.replay()
        return result

    return replay


def all_lookups(reward: cige.Reward, images: Tensor) -> Iterator[Row]:
    compiled = torch.compile(eager_lookup, dynamic=False)
    codes, latents = workloads.latents(reward.tokenizer, images)
    peers = {"eager": lambda: eager_lookup(latents, codes), **kmeans_peers(latents, codes)}
    yield from lookups("lookup, trained 8192×64", codes, latents, peers)
    for size, dim in (8192, 64), (16384, 8), (16384, 256):
        parts = [part.cuda() for part in codes_and_latents("gaussian", size, dim, IMAGES * 1024)]
        peers = {"torch.compile": functools.partial(compiled, *reversed(parts))}
        yield from lookups(f"lookup, Gaussian {size}×{dim}", *parts, peers)
        torch.cuda.empty_cache()


def token_scoring(reward: cige.Reward, generated: Tensor, reference: Tensor) -> Iterator[Row]:
    tokens, scorer = (
        (reward.tokenize(generated), reward.tokenize(reference)),
        TokenScorer(reward.index, "cuda"),
    )
    ours = functools.partial(cige.score_tokens, *tokens, reward.index)
    calls: dict[str, Call] = {
        "cige_fast": ours,
        "cige_fast, CUDA graph": graphed(ours),
        "eager, sorting": lambda: scorer.by_sorting(*tokens),
        "torch.compile, sorting": functools.partial(torch.compile(scorer.by_sorting), *tokens),
        "torch.compile, all pairs": functools.partial(torch.compile(scorer.by_comparing), *tokens),
    }
    checked = {name: (call, 1e-5) for name, call in calls.items()}
    yield from scores("token scoring, 256 pairs", ours(backend="reference"), checked)


def policy(reward: cige.Reward, images: Tensor) -> Iterator[Row]:
    codes, latents = workloads.latents(reward.tokenizer, images)
    handle, squares = reward.tokenizer.codebook.handle, codes.square().sum(1)

    def eager() -> Tensor:
        least = torch.addmm(squares, latents, codes.T, alpha=-2).topk(16, largest=False)[0]
        return least + latents.square().sum(1, keepdim=True)

    calls = {
        "cige_fast": (lambda: nearest(latents, handle, 16, "auto")[1], 1e-4),
        "eager": (eager, 0.1),
    }
    work = f"nearest 16 codes, {len(images)} images"
    yield from scores(work, nearest(latents, handle, 16, "cpp")[1], calls)


def rewards(reward: cige.Reward, generated: Tensor, reference: Tensor) -> Iterator[Row]:
    encode, scorer = eager_encoder(reward.tokenizer, "cuda"), TokenScorer(reward.index, "cuda")
    codes = reward.tokenizer.weights["codebook"].cuda()
    rough, tokens = cige.Reward(precision="bf16"), reward.tokenize(reference)

    def eager() -> Tensor:  # with PyTorch's default, TF32 convolutions
        grids = (
            eager_lookup(encode(x).flatten(0, 2), codes).view(-1, 32, 32)
            for x in (generated, reference)
        )
        return scorer.by_sorting(*grids)

    # A token that rounding flips moves a score by about 0.001.
    calls = {
        "cige_fast": (lambda: reward(generated, reference), 5e-3),
        "cige_fast, CUDA graph": (graphed(lambda: reward(generated, reference)), 5e-3),
        "cige_fast, tokenised references": (lambda: reward(generated, tokens), 5e-3),
        "cige_fast, bf16": (lambda: rough(generated, reference), 0.2),
        "eager": (eager, 0.1),
    }
    expected = cige.Reward(backend="reference")(generated, reference)
    yield from scores(
        f"images to rewards, {len(generated)} pair{'s' * (len(generated) > 1)}", expected, calls
    )


def ceilings() -> Row:
    matrix, block = torch.randn(8192, 8192, device="cuda").half(), torch.rand(2**28, device="cuda")
    return {
        "fp16_flops": 2 * 8192**3 / seconds(lambda: matrix @ matrix),
        "bytes_per_second": 2 * block.nbytes / seconds(block.clone),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--photos", metavar="FOLDER", help="default: scikit-image's samples")
    parser.add_argument("--output", type=Path, default=Path("bench/results/gpu.json"))
    args = parser.parse_args()
    torch.backends.cudnn.benchmark = True
    generated, reference = (images.cuda() for images in workloads.pairs(args.photos, IMAGES))
    start = time.perf_counter()
    reward = cige.Reward()
    reward(generated, reference)
    names = "torch", "triton", "flash-kmeans", "flashlib"
    installed = {
        found.name.replace("_", "-"): found.version for found in importlib.metadata.distributions()
    }
    results = {
        "first_call_seconds": time.perf_counter() - start,
        "gpu": torch.cuda.get_device_name(),
        "versions": {name: installed[name] for name in names if name in installed},
        "signature": reward.signature,
        "ceilings": ceilings(),
        "rows": [],
    }
    print(results, flush=True)
    parts = [all_lookups(reward, reference), token_scoring(reward, generated, reference)]
    parts += [rewards(reward, generated[:count], reference[:count]) for count in (1, 32, IMAGES)]
    parts.append(policy(reward, reference[:32]))
    for part in parts:
        for row in part:
            results["rows"].append(row)
            quality = f"{row['wrong']:.3%} wrong" if "wrong" in row else f"error {row['error']:.1e}"
            print(
                f"{row['work']:<30}{row['name']:<33}{row['seconds'] * 1e3:9.3f} ms  {quality}",
                flush=True,
            )
    results["tiles"] = gpu_tiles.sweep(reward, generated, reference)
    args.output.parent.mkdir(parents=True, exist_ok=True)
    args.output.write_text(json.dumps(results, indent=1, ensure_ascii=False) + "\n")


if __name__ == "__main__":
    main()
