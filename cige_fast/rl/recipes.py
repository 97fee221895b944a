"""The settings of a training run, the paper's presets and the networks."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from cige_fast.base.settings import Settings, setting

Estimator = Literal["credit", "tokens", "pixels"]
Baseline = Literal["leave-one-out", "batch"]
Optimizer = Literal["adam", "muon"]
MixedPrecision = Literal["no", "bf16", "fp16"]
SAMPLES = 32
TEMPERATURE = 0.25
MAX_SAMPLES = 1024
SHARE = 8.0
MAX_SHARE = 1000
MOST_HELDOUT = 200
CROP = 0.4  # the least side of a crop from a collection that has too few photos
CLASS_REFERENCES = 5  # for each free sample, as COCO has five captions for each photo
PIXEL_SHARES = 0.03, 0.3, 3.0  # at which the experiment tries its pixel loss
BACKBONE = "facebook/dinov2-small"
BACKBONE_SIZE = 112
TEACHER_STEPS = 18
DDIM_STEPS = 50


@dataclass(frozen=True)
class GeneratorRecipe(Settings):
    """How a model is trained, in any stage."""

    steps: int = setting(3000, "the number of optimiser steps", low=1)
    batch_size: int = setting(16, "the images in each step, over all processes", 1, 2**20)
    accumulation: int = setting(
        1, "the number of parts in which each process takes its images, to save memory", low=1
    )
    optimizer: Optimizer = setting(
        "adam", "what moves the convolutions' weights; muon learns more in a short run"
    )
    learning_rate: float | None = setting(
        None, "the peak learning rate; default: one that suits the network's width"
    )
    warmup: int = setting(50, "the steps over which the learning rate rises")
    cooldown: float = setting(
        0.5, "the last share of the steps, over which the learning rate falls to 0", high=1
    )
    mixed_precision: MixedPrecision = setting(
        "no", "the lower precision, if any, in which the network runs"
    )
    average: float = setting(
        0.99, "the decay of the moving average of the weights, which is what is saved", high=1
    )
    target_decay: float = setting(
        0.95,
        "the decay of the consistency target's weights; in training from scratch, its first value",
        high=1,
    )
    distance: Literal["l2", "perceptual"] = setting(
        "l2", "how the consistency loss compares two images"
    )
    perceptual_model: str = setting(
        "microsoft/resnet-50", "the ResNet whose features the perceptual distance compares"
    )
    crop: float = setting(
        1.0,
        "the least side of a random crop, as a share of the photo's; 1 takes the central square",
        low=0.05,
        high=1,
    )
    seed: int = setting(0, "the seed of the first weights, the photos' order and the noise")
    checkpoint_every: int = setting(500, "the steps between checkpoints", low=1)
    keep_every: int = setting(
        0, "also keep the model every so many steps, under steps/; 0 keeps only the last"
    )


@dataclass(frozen=True)
class RewardRecipe(Settings):
    """How fine-tuning uses the reward."""

    reward_share: float = setting(
        SHARE,
        "the length of the reward's gradient on an image, over that of the consistency loss",
        high=MAX_SHARE,
    )
    reward_weight: float | None = setting(
        None, "a fixed weight for the reward's loss, in place of the share; 0 trains a control"
    )
    reward_sigma: float | None = setting(
        None, "the highest noise level that is rewarded; default: all are"
    )
    estimator: Estimator = setting("credit", "how the reward's gradient is estimated")
    baseline: Baseline = setting(
        "leave-one-out", "what a draw's reward is compared with: its image's or its batch's others"
    )
    samples: int = setting(SAMPLES, "the estimator's draws for each image", 1, MAX_SAMPLES)
    temperature: float = setting(
        TEMPERATURE, "how far the drawn tokens stray from the nearest codes", 1e-6, 1e6
    )


@dataclass(frozen=True)
class Plan(Settings):
    """The size of `cige rl experiment`."""

    network: str = setting("small32", "the network, by name or as a UNet2DModel's config.json")
    teacher_steps: int = setting(6000, "the steps for which the teacher is trained", low=1)
    distil_steps: int = setting(3000, "the steps for which the student is distilled", low=1)
    finetune_steps: int = setting(200, "the steps of fine-tuning for each arm and seed", low=1)
    optimizer: Optimizer = setting("muon", "what moves the convolutions' weights in every stage")
    seeds: int = setting(3, "how many times each arm is fine-tuned", 2, 100)
    batch_size: int = setting(16, "the images in each step", 1, 2**20)
    mixed_precision: MixedPrecision = setting(
        None, "the lower precision, if any, in which the network runs; default: bf16 if it is fast"
    )
    crop: float | None = setting(
        None,
        "the least side of a random crop, as a share of the photo's; default: the central square, "
        f"or {CROP} with fewer photos than --sample-count",
        low=0.05,
        high=1,
    )
    heldout_count: int = setting(MOST_HELDOUT, "the most held-out photos that are denoised", low=2)
    sample_count: int = setting(
        1000, "the samples, and the real images, that are compared with each other", low=4
    )


# Each of these replaces some defaults, and yields to the options that are given.
QUICK = {
    "teacher_steps": 200,
    "distil_steps": 75,
    "finetune_steps": 10,
    "batch_size": 8,
    "heldout_count": 16,
    "sample_count": 48,
}
FINETUNING: dict[str, Any] = {"tf": "log", "steps": 1000}
PAPER: dict[str, Any] = {
    "tokenizer": "vqvae",
    "tf": "count",
    "baseline": "batch",
    "reward_sigma": 80.0,
    "cooldown": 0.0,
}
PRESETS: dict[str, dict[str, Any]] = {
    "imagenet64": {**PAPER, "batch_size": 32, "learning_rate": 8e-6},
    "bedroom256": {**PAPER, "batch_size": 128, "learning_rate": 1e-5},
}


def _published(size: int, widths: tuple[int, ...], layers: int, time: str) -> dict[str, Any]:
    """A network of Song et al., as the arguments of `UNet2DModel`."""
    plain = len(widths) - 3  # the three lowest resolutions have attention
    return {
        "sample_size": size,
        "block_out_channels": widths,
        "layers_per_block": layers,
        "down_block_types": ("ResnetDownsampleBlock2D",) * plain + ("AttnDownBlock2D",) * 3,
        "up_block_types": ("AttnUpBlock2D",) * 3 + ("ResnetUpsampleBlock2D",) * plain,
        "attention_head_dim": 64,
        "resnet_time_scale_shift": time,
        "downsample_type": "resnet",
        "upsample_type": "resnet",
    }


def _small(size: int, widths: tuple[int, ...]) -> dict[str, Any]:
    """A network that a CPU can train, as the arguments of `UNet2DModel`."""
    return {
        "sample_size": size,
        "block_out_channels": widths,
        "layers_per_block": 1,
        "down_block_types": ("DownBlock2D",) * len(widths),
        "up_block_types": ("UpBlock2D",) * len(widths),
        "attention_head_dim": 32,
        "norm_num_groups": 4,
        "resnet_time_scale_shift": "scale_shift",
    }


NETWORKS: dict[str, dict[str, Any]] = {
    "small": _small(size=64, widths=(16, 32, 64, 64)),
    "small32": _small(size=32, widths=(32, 64, 96, 128)),
    "imagenet64": {
        **_published(size=64, widths=(192, 384, 576, 768), layers=3, time="scale_shift"),
        "attn_norm_num_groups": 32,
    },
    "bedroom256": _published(
        size=256, widths=(256, 256, 512, 512, 1024, 1024), layers=2, time="default"
    ),
}


def network(name: str) -> dict[str, Any]:
    """The arguments of `UNet2DModel`, by name or from its config.json."""
    if name in NETWORKS:
        return NETWORKS[name]
    try:
        return dict(json.loads(Path(name).read_bytes()))
    except (OSError, TypeError, ValueError) as error:
        raise ValueError(
            f"network must be one of {tuple(NETWORKS)} or a UNet2DModel's config.json: {error}"
        ) from error
