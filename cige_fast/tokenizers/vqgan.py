"""The VQGAN family: models with an `encoder`, a `quant_conv` and a codebook in `quantize`."""

from pathlib import Path
from typing import Any, TypeGuard, get_args

from torch import Tensor, nn

from cige_fast.base.extras import require
from cige_fast.base.scalars import check_choice
from cige_fast.data.images import Range, Size, as_range
from cige_fast.models import pretrained
from cige_fast.tokenizers.foreign import EncoderTokenizer, Metric
from cige_fast.tokenizers.own_ids import PROBE_SIDE, fitting_metrics

_PARTS = "encoder", "quant_conv", "quantize"


class VQGANTokenizer(EncoderTokenizer):
    """What `from_vqgan` gives."""

    probe_side = PROBE_SIDE  # these encoders are slow, and take any size


class StillVideoEncoder(nn.Module):
    """Emu3's encoder of videos, which reads an image as so many equal frames."""

    def __init__(self, encoder: nn.Module, quant_conv: nn.Module, frames: int) -> None:
        super().__init__()
        self.encoder = encoder
        self.quant_conv = quant_conv
        self.frames = frames

    def forward(self, images: Tensor) -> Tensor:
        """[B, 3, H, W] images -> [B, D, H', W'] latents."""
        video = images[:, None].repeat(1, self.frames, 1, 1, 1)
        features = self.encoder(video).transpose(1, 2)  # [B, C, 1, H', W']
        return self.quant_conv(features).squeeze(2)


def is_vqgan(model: object) -> TypeGuard[nn.Module]:
    """Whether `from_vqgan` knows this kind of model, be it only to say why it cannot serve."""
    vq = _vq_part(model)
    if not all(hasattr(vq, part) for part in _PARTS):
        return False
    return hasattr(vq.quantize, "embedding") or _is_gumbel(vq.quantize)


def from_vqgan(
    model: nn.Module,
    input_range: Range | None = None,
    size: int | Size = 256,
    *,
    metric: Metric | None = None,
) -> EncoderTokenizer:
    """A tokenizer whose ids are the model's own. A model whose ids it cannot give is an error.

    Args:
        model: a VQ model, or a transformers model that has one as its `vqmodel`.
        input_range: the range of the pixels that the model expects; by default its family's.
        size: what images are resized to, unless the caller picks another.
        metric: how a latent's code is chosen: "l2", "cosine" or "dot". By default it is the one
            that gives the model's own ids, but "cosine" for transformers' Janus.
    """
    if metric is not None:
        check_choice(metric, "metric", get_args(Metric))
    vq = _vq_part(model)
    _check_supported(vq)
    config = getattr(vq, "config", None)
    if input_range is None:
        # aMUSEd, which takes [0, 1], is the family that decodes from ids.
        is_amused = getattr(config, "lookup_from_codebook", False)
        input_range = (0, 1) if is_amused else (-1, 1)

    frames = getattr(config, "temporal_downsample_factor", None)
    encoder: nn.Module = nn.Sequential(vq.encoder, vq.quant_conv)
    if frames:
        encoder = StillVideoEncoder(vq.encoder, vq.quant_conv, frames)
    fitting = fitting_metrics(vq, encoder, as_range(input_range), is_video=bool(frames))
    return VQGANTokenizer(
        encoder,
        vq.quantize.embedding.weight,
        input_range=input_range,
        metric=metric or _default_metric(vq, fitting),
        size=size,
    )


def load_vqgan(folder: Path) -> EncoderTokenizer:
    """The tokenizer of the diffusers `VQModel` in a folder."""
    config = require("diffusers", "tokenizers").VQModel.load_config(folder)
    if config.get("_class_name") != "VQModel":
        kind = config.get("_class_name") or config.get("model_type") or "model"
        raise ValueError(
            f"tokenizer {folder} holds a {kind} that is not a diffusers VQModel; load a VQ model "
            "of another library yourself and pass it to from_vqgan, and for a backbone see "
            "`cige tokenizer fit`"
        )
    return from_vqgan(pretrained.load("VQModel", folder, "tokenizers", library="diffusers"))


def _vq_part(model: object) -> Any:
    """The VQ model inside transformers' Chameleon, Emu3 or Janus, or else the model itself."""
    return getattr(getattr(model, "base_model", model), "vqmodel", model)


def _is_gumbel(quantizer: object) -> bool:
    return hasattr(quantizer, "proj") and hasattr(quantizer, "embed")


def _check_supported(vq: Any) -> None:
    name = type(vq).__name__
    if not is_vqgan(vq):
        raise TypeError(
            f"a {name} is not a VQ model with an encoder, a quant_conv and a quantize.embedding; "
            "wrap its parts in an EncoderTokenizer, or its own encoding in a FunctionTokenizer"
        )
    if _is_gumbel(vq.quantize):
        raise ValueError(
            f"this {name} has a Gumbel quantiser, whose ids are random even in evaluation mode; "
            "for its likeliest ids, wrap quantize.proj(latents).argmax(1) in a FunctionTokenizer"
        )
    if hasattr(vq.quantize, "v_patch_nums") or hasattr(vq, "img_to_idxBl"):
        raise ValueError(
            f"this {name} has a multi-scale quantiser, as VAR does: its ids code residuals at "
            "several scales and are not one grid; to score one scale, wrap that scale's ids in a "
            "FunctionTokenizer"
        )
    if getattr(vq.quantize, "remap", None) is not None:
        raise ValueError(f"this {name} remaps its ids; wrap its encoding in a FunctionTokenizer")


def _default_metric(vq: Any, fitting: list[Metric] | None) -> Metric:
    """One of the `fitting` metrics, which are None for a quantiser that cannot be run."""
    # transformers' Janus picks the nearest codes, but DeepSeek's own quantiser normalises first,
    # and the language model was trained on those ids.
    if any(kind.__name__ == "JanusVQVAE" for kind in type(vq).__mro__):
        return "cosine"
    declared: Metric = "cosine" if getattr(vq.quantize, "l2_norm", False) else "l2"
    if fitting is None or declared in fitting:
        return declared
    if not fitting:
        raise ValueError(
            f"this {type(vq).__name__} gives no ids to check ours against; say how it chooses a "
            "code, with from_vqgan(model, metric=...)"
        )
    return fitting[0]
