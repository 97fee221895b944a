"""Times each kernel with the shipped tiles and with their neighbours, in device time."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from triton.runtime.errors import OutOfResources

import cige_fast as cige
from bench import workloads
from cige_fast.data.images import Pixels
from cige_fast.kernels import conv, launch, lookup, score
from cige_fast.tokenizers.vqvae import PATCH
from tests.inputs import codes_and_latents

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
        for _ in range(10):
            call()
        torch.cuda.synchronize()
    events = profile.key_averages()
    return {
        event.key: round(event.device_time_total / 10, 1)
        for event in events
        if event.device_time_total
    }


def try_tiles(
    work: str,
    shipped: Any,
    changes: list[dict[str, int]],
    prepare: Callable[[Any], Callable[[], Tensor]],
) -> Iterator[dict[str, Any]]:
    expected = prepare(shipped)().double()
    for change in [{}, *changes]:
        call = prepare(dataclasses.replace(shipped, **change))
        try:
            differing = ~torch.isclose(call().double(), expected, rtol=0, atol=1e-4)
        except OutOfResources:
            continue
        assert differing.double().mean() < 1e-4, (work, change)  # near-ties may fall either way
        times = kernel_times(call)
        print(f"{work:<22}{sum(times.values()):8.1f} us {change or 'shipped'} {times}", flush=True)
        yield {"work": work, "change": change, "microseconds": times}


def lookup_call(
    codebook: cige.Codebook, latents: Tensor, tiles: lookup.Tiles
) -> Callable[[], Tensor]:
    codes = lookup.Codes(codebook.codes, codebook.ids, False, latents.device, tiles)
    return functools.partial(lookup.lookup, latents, codes)


def with_tiles(
    launcher: Callable[..., Tensor], *args: Any
) -> Callable[[Any], Callable[[], Tensor]]:
    return lambda tiles: functools.partial(launcher, *args, tiles)


def sweep(reward: cige.Reward, generated: Tensor, reference: Tensor) -> list[dict[str, Any]]:
    rows: list[dict[str, Any]] = []
    device, index = reference.device, reward.index
    cases = {"lookup trained": workloads.latents(reward.tokenizer, reference)}
    for size, dim in (16384, 8), (16384, 256):
        cases[f"lookup {size}×{dim}"] = codes_and_latents(
            "gaussian", size, dim, len(reference) * 1024
        )
    for work, (codes, latents) in cases.items():
        shipped = lookup.default_tiles(codes.shape[1], launch.shared_memory(device))
        rows += try_tiles(
            work,
            shipped,
            LOOKUP,
            functools.partial(lookup_call, cige.Codebook(codes), latents.to(device)),
        )

    tokens = reward.tokenize(generated), reward.tokenize(reference)[:, None]
    settings = index.table.for_triton(device), index.documents, index.id_limit, 2, 2, 0
    rows += try_tiles("score", score.Tiles(), SCORE, with_tiles(score.score, *tokens, *settings))

    rows += try_tiles(
        "patches", conv.Tiles(), [], lambda _: lambda: Pixels(reference).patches(PATCH, "triton")
    )
    values = Pixels(reference).patches(PATCH, "triton")
    for number, layer in enumerate(reward.tokenizer.layers):
        filters = conv.Filters(layer.weight.permute(0, 2, 3, 1), layer.bias, False, device)
        prepare = with_tiles(conv.conv, values, filters, layer.stride, layer.relu)
        rows += try_tiles(f"conv {number}", conv.Tiles(), CONV, prepare)
        values = layer(values)
    return rows
