"""Finding how a VQ model chooses its codes, from the ids that it gives itself."""

import inspect
from collections.abc import Iterator, Mapping
from types import SimpleNamespace
from typing import Any, get_args

import torch
from torch import Tensor, nn

from cige_fast.base.numerics import fixed_numerics
from cige_fast.data.images import Range
from cige_fast.models.probe import check_repeatable, probe_picture
from cige_fast.tokenizers.foreign import Metric, frozen_copy

PROBE_SIDE = 64  # of the picture that the model encodes
_BLEND_SIDE = 16  # of the grid of made-up latents that its quantiser gets
_ROUNDING = 2e-5  # the relative error allowed to a quantiser's float32 distances


@torch.inference_mode(False)
def fitting_metrics(
    model: Any, encoder: nn.Module, input_range: Range, is_video: bool
) -> list[Metric] | None:
    """The metrics under which the model's own ids are the best codes for `encoder`'s latents.

    It is an error if the model gives ids and no metric fits them. The list is empty if it gives
    no ids, and None if its quantiser is a mere holder of codes, which cannot be run.
    """
    lacks_forward = getattr(type(model.quantize), "forward", None) is nn.Module.forward
    if lacks_forward or not callable(model.quantize):
        return None
    name = type(model).__name__
    low, high = input_range
    size = PROBE_SIDE, PROBE_SIDE
    twin = _runnable_copy(model)
    ours = frozen_copy(encoder)
    codes = twin.quantize.embedding.weight.detach().to("cpu", torch.float32)
    blends = _blends(codes)

    def scaled(unit: Tensor) -> Tensor:
        return unit * (high - low) + low

    def quantized(latents: Tensor) -> list[Tensor]:
        return list(_integer_tensors(twin.quantize(latents[:, None] if is_video else latents)))

    with torch.no_grad(), torch.random.fork_rng([]), fixed_numerics(codes.device, "fp32"):
        latents = check_repeatable(lambda unit: ours(scaled(unit)), size, f"this {name}'s encoder")
        try:
            encoded = _encoded(twin, scaled(probe_picture(size)), latents)
            picture_ids = list(_integer_tensors(encoded))
            # diffusers and LDM encode to latents, and leave the quantiser to their decoding.
            own_latents = getattr(encoded, "latents", encoded)
            if not picture_ids:
                picture_ids = quantized(own_latents if torch.is_tensor(own_latents) else latents)
            blend_ids = quantized(blends)
        except (AssertionError, AttributeError, RuntimeError, TypeError) as error:
            raise ValueError(
                f"this {name} cannot be run as a VQGAN is ({error}); wrap its parts in an "
                "EncoderTokenizer, or its own encoding in a FunctionTokenizer"
            ) from error
        if not picture_ids and not blend_ids:
            return []
        trials = (latents, picture_ids), (blends, blend_ids)
        fitting = [
            metric
            for metric in get_args(Metric)
            if all(_fits(metric, given, codes, ids) for given, ids in trials)
        ]
    if not fitting:
        raise ValueError(
            f"the ids of this {name} are not the best codes for its latents by distance, cosine "
            f"or dot product: its {type(twin.quantize).__name__} may be random, residual or "
            "multi-scale; wrap its own encoding in a FunctionTokenizer"
        )
    return fitting


def _runnable_copy(model: Any) -> Any:
    """The model in float32 on the CPU. Running the original could update its averaged codes."""
    if isinstance(model, nn.Module):
        unneeded = tuple(getattr(model, part, None) for part in ("decoder", "loss"))
        return frozen_copy(model, without=unneeded)
    if isinstance(model.quantize, nn.Module):
        return SimpleNamespace(quantize=frozen_copy(model.quantize))
    return model


def _encoded(model: Any, images: Tensor, latents: Tensor) -> Any:
    """What the model's `encode` returns, or `latents` if it has none."""
    if not hasattr(model, "encode"):
        return latents
    if "image_sizes" in inspect.signature(model.encode).parameters:  # transformers' Emu3
        return model.encode(images, image_sizes=torch.tensor([images.shape[2:]]))
    return model.encode(images)


def _integer_tensors(output: object) -> Iterator[Tensor]:
    """The ids in a model's output, in whatever tuples or records it wraps them."""
    if isinstance(output, Tensor):
        if output.dim() and output.dtype in (torch.int32, torch.int64):
            yield output
    elif isinstance(output, Mapping | list | tuple):
        for part in output.values() if isinstance(output, Mapping) else output:
            yield from _integer_tensors(part)


def _blends(codes: Tensor) -> Tensor:
    """[1, D, H, W] weighted sums of two codes. They tell metrics apart where a picture may not."""
    generator = torch.Generator().manual_seed(0)
    shape = 2, _BLEND_SIDE, _BLEND_SIDE
    pairs = codes[torch.randint(len(codes), shape, generator=generator)]
    weights = torch.rand(*shape, 1, generator=generator, dtype=torch.float32)
    return (pairs * weights).sum(0).permute(2, 0, 1)[None].contiguous()


def _fits(metric: Metric, latents: Tensor, codes: Tensor, outputs: list[Tensor]) -> bool:
    """Whether `outputs` is one grid of the best codes for [1, D, H, W] latents, up to rounding."""
    if len(outputs) != 1 or latents.dim() != 4 or latents.shape[1] != codes.shape[1]:
        return False
    points = latents[0].flatten(1).T
    ids = outputs[0].flatten().long()
    if len(ids) != len(points) or ids.min() < 0 or ids.max() >= len(codes):
        return False

    lengths = codes.norm(dim=1)
    merits = points @ codes.T  # [points, codes], where the best code has the largest
    if metric == "l2":
        merits -= lengths.square() / 2
    elif metric == "cosine":
        merits /= lengths.clamp_min(1e-12)
    best = merits.max(1)
    shortfall = best.values - merits.gather(1, ids[:, None])[:, 0]

    point_length = points.norm(dim=1)
    code_length = torch.maximum(lengths[ids], lengths[best.indices])
    scale = {
        "l2": point_length.square() + code_length.square(),
        "cosine": point_length,
        "dot": point_length * code_length,
    }[metric]
    return bool((shortfall <= _ROUNDING * scale).all())
