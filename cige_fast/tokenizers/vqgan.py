"""The VQGAN family: diffusers' `VQModel`, taming-transformers' and LlamaGen's."""

from pathlib import Path
from typing import Any

from torch import nn

from cige_fast.base.extras import require
from cige_fast.data.images import Range, Size
from cige_fast.tokenizers.foreign import EncoderTokenizer


def is_vqgan(model: Any) -> bool:
    return all(hasattr(model, part) for part in ("encoder", "quant_conv", "quantize")) and hasattr(
        model.quantize, "embedding"
    )


def from_vqgan(
    model: Any, input_range: Range | None = None, size: int | Size = 256
) -> EncoderTokenizer:
    """A tokenizer whose ids are the model's own. `input_range` defaults to its family's."""
    if getattr(model.quantize, "remap", None) is not None:
        raise ValueError("tokenizer: a quantiser that remaps its ids needs a FunctionTokenizer")
    # aMUSEd, which takes [0, 1], is the family that decodes from ids.
    amused = getattr(getattr(model, "config", None), "lookup_from_codebook", False)
    return EncoderTokenizer(
        nn.Sequential(model.encoder, model.quant_conv),
        model.quantize.embedding,
        input_range=input_range or ((0, 1) if amused else (-1, 1)),
        metric="cosine" if getattr(model.quantize, "l2_norm", False) else "l2",
        size=size,
    )


def load_vqgan(folder: Path) -> EncoderTokenizer:
    """diffusers reads safetensors if it can, and other weights with `weights_only=True`."""
    model_class = require("diffusers", "tokenizers").VQModel
    kind = model_class.load_config(folder).get("_class_name")
    if kind != "VQModel":
        raise ValueError(
            f"tokenizer {folder} holds a {kind or 'model'} that is not a diffusers VQModel; "
            "for a backbone, see `cige tokenizer fit`"
        )
    model, report = model_class.from_pretrained(
        folder, output_loading_info=True, low_cpu_mem_usage=False
    )
    if report["missing_keys"]:
        raise ValueError(f"tokenizer {folder} lacks the weights {report['missing_keys'][:3]}")
    return from_vqgan(model)
