"""Times each kernel with the shipped tiles and with their neighbours, in device time."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from triton.runtime.errors import OutOfResources

import cige_fast as cige
from bench import workloads
from cige_fast.data.images import Pixels
from cige_fast.kernels import conv, launch, lookup, score
from cige_fast.scoring import score_settings
from cige_fast.tokenizers.vqvae import PATCH
from tests.inputs import codes_and_latents

Row = dict[str, Any]
Call = Callable[[], Tensor]
Tiles = conv.Tiles | lookup.Tiles | score.Tiles
CALLS = 10
# The changes to each kernel's shipped tiles that are tried, one at a time.
LOOKUP = [{"warps": 4, "slots": 32}, {"stages": 2}, {"decide_rows": 2}, {"decide_dims": 16}]
SCORE = [
    {"blocks": 128, "warps": 4},
    {"blocks": 512, "warps": 16},
    {"registers": 64},
    {"registers": 128},
]
CONV = [{"warps": 8}, {"depth": 64}, {"pixels": 64}, {"stages": 2}]


def kernel_times(call: Callable[[], Any]) -> dict[str, float]:
    """Microseconds a call in each kernel."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        for _ in range(CALLS):
            call()
        torch.cuda.synchronize()
    events = profile.key_averages()
    return {
        event.key: round(event.device_time_total / CALLS, 1)
        for event in events
        if event.device_time_total
    }


def timed(work: str, call: Callable[[], Any], change: dict[str, int]) -> Row:
    """The row of a call whose tiles have that change. It is printed too."""
    times = kernel_times(call)
    print(f"{work:<26}{sum(times.values()):8.1f} us {change or 'shipped'} {times}", flush=True)
    return {"work": work, "change": change, "microseconds": times}


def try_tiles(
    work: str, shipped: Tiles, changes: list[dict[str, int]], prepare: Callable[[Tiles], Call]
) -> Iterator[Row]:
    """A row for the shipped tiles, and for each change that fits this GPU."""
    expected = prepare(shipped)().double()
    for change in [{}, *changes]:
        call = prepare(dataclasses.replace(shipped, **change))
        try:
            differing = ~torch.isclose(call().double(), expected, rtol=0, atol=1e-4)
        except OutOfResources:
            continue
        assert differing.double().mean() < 1e-4, (work, change)  # near-ties may fall either way
        yield timed(work, call, change)


def lookup_call(codebook: cige.Codebook, latents: Tensor, tiles: lookup.Tiles) -> Call:
    """The lookup of those latents, with the codes laid out for those tiles."""
    cosine = codebook.metric == "cosine"
    codes = lookup.Codes(codebook.codes, codebook.ids, cosine, latents.device, tiles)
    return functools.partial(lookup.lookup, latents, codes)


def with_tiles(launcher: Callable[..., Tensor], *args: Any) -> Callable[[Tiles], Call]:
    """A function from tiles to the launcher's call with them."""
    return lambda tiles: functools.partial(launcher, *args, tiles=tiles)


def lookup_rows(work: str, codebook: cige.Codebook, latents: Tensor) -> Iterator[Row]:
    """The rows of one codebook's lookup."""
    shipped = lookup.default_tiles(codebook.dim, launch.shared_memory(latents.device))
    return try_tiles(work, shipped, LOOKUP, functools.partial(lookup_call, codebook, latents))


def default_kernels(reward: cige.Reward, images: Tensor) -> Iterator[Row]:
    """The default tokenizer's kernels in turn. Only its lookup has tiles to change."""
    tokenizer = reward.tokenizer
    large = Pixels(F.interpolate(images, scale_factor=2))
    yield timed("default resize from 512", lambda: large.resized(reward.size, "triton"), {})
    yield timed("default pixel_bytes", lambda: Pixels(images).bytes("triton"), {})
    values, _ = Pixels(images).bytes("triton")
    for number, layer in enumerate([tokenizer.stem, *itertools.chain(*tokenizer.stages)]):
        yield timed(f"default layer {number}", functools.partial(layer, values), {})
        values = layer(values)
    yield timed("default encoder", lambda: tokenizer.latents(Pixels(images)), {})
    latents = tokenizer.latents(Pixels(images)).flatten(0, 2)
    yield from lookup_rows("default lookup", tokenizer.codebook, latents)


def sweep(reward: cige.Reward, generated: Tensor, reference: Tensor) -> Iterator[Row]:
    """The kernels of a reward with the VQ-VAE, and the lookup in two Gaussian codebooks."""
    device = reference.device
    _, latents = workloads.latents(reward.tokenizer, reference)
    yield from lookup_rows("lookup trained", reward.tokenizer.codebook, latents)
    for size, dim in (16384, 8), (16384, 256):
        codes, latents = codes_and_latents("gaussian", size, dim, len(reference) * 1024)
        yield from lookup_rows(f"lookup {size}×{dim}", cige.Codebook(codes), latents.to(device))

    tokens = reward.tokenize(generated), reward.tokenize(reference)[:, None]
    table = reward.index.table.for_triton(device)
    settings = score_settings(reward.index, reward.beta, reward.tf)
    prepare = with_tiles(score.score, *tokens, table, settings)
    yield from try_tiles("score", score.Tiles(), SCORE, prepare)

    patches = functools.partial(Pixels(reference).patches, PATCH, "triton")
    yield timed("patches", patches, {})
    values = patches()
    for number, layer in enumerate(reward.tokenizer.layers):
        weight = layer.weight.permute(0, 2, 3, 1)
        filters = conv.Filters(weight, layer.bias, bf16=False, device=device)
        prepare = with_tiles(conv.conv, values, filters, layer.stride, layer.relu)
        yield from try_tiles(f"conv {number}", conv.Tiles(), CONV, prepare)
        values = layer(values)
