"""The settings of a training run, the paper's presets and the networks."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from cige_fast.base.settings import Settings, setting

Estimator = Literal["credit", "tokens", "pixels"]
Baseline = Literal["leave-one-out", "batch"]
SAMPLES = 32
TEMPERATURE = 0.25
MAX_SAMPLES = 1024
MOST_HELDOUT = 200
BACKBONE = "facebook/dinov2-small"
BACKBONE_SIZE = 112
TEACHER_STEPS = 18


@dataclass(frozen=True)
class GeneratorRecipe(Settings):
    steps: int = setting(3000, "optimiser steps", 1)
    batch_size: int = setting(16, "images a step, over all processes", 1, 2**20)
    accumulation: int = setting(1, "parts in which each process takes its images", 1)
    learning_rate: float | None = setting(None, "of Adam; by default, from the network's width")
    warmup: int = setting(50, "steps over which the learning rate rises")
    cooldown: float = setting(0.5, "the last share of the steps, over which it falls to 0", 0, 1)
    mixed_precision: Literal["no", "bf16", "fp16"] = setting("no", "of the network")
    average: float = setting(0.99, "decay of the average of the weights that is saved", 0, 1)
    target_decay: float = setting(0.95, "decay of the consistency target's weights", 0, 1)
    distance: Literal["l2", "perceptual"] = setting("l2", "of the consistency loss")
    perceptual_model: str = setting("microsoft/resnet-50", "the ResNet of that distance")
    crop: float = setting(1.0, "least side of a random crop, as a share; 1 is central", 0.05, 1)
    seed: int = setting(0, "of the weights, the data and the noise")
    checkpoint_every: int = setting(500, "steps", 1)
    keep_every: int = setting(0, "also keep the model every so many steps, under steps/")


@dataclass(frozen=True)
class RewardRecipe(Settings):
    reward_weight: float = setting(0.1, "of the reward's loss; 0 trains a control")
    reward_sigma: float = setting(3.0, "the highest noise level that is rewarded")
    estimator: Estimator = setting("credit", "of the reward's gradient")
    baseline: Baseline = setting("leave-one-out", "what a reward is compared with")
    samples: int = setting(SAMPLES, "drawn for each image", 1, MAX_SAMPLES)
    temperature: float = setting(TEMPERATURE, "of the token policy", 1e-6, 1e6)


@dataclass(frozen=True)
class Plan(Settings):
    network: str = setting("small", "a name, or a UNet2DModel's config.json")
    teacher_steps: int = setting(3000, "of the teacher", 1)
    distil_steps: int = setting(1500, "of the student", 1)
    finetune_steps: int = setting(250, "of each arm and seed", 1)
    seeds: int = setting(3, "of fine-tuning", 2, 100)
    batch_size: int = setting(16, "images a step", 1, 2**20)
    mixed_precision: Literal["no", "bf16", "fp16"] = setting(None, "by default bf16, if it is fast")
    heldout_count: int = setting(MOST_HELDOUT, "the most held-out photos that are denoised", 2)
    sample_count: int = setting(1000, "samples, and real crops, for the Fréchet distance", 2)


QUICK = {
    "teacher_steps": 200, "distil_steps": 75, "finetune_steps": 10, "batch_size": 8,
    "heldout_count": 16, "sample_count": 48,
}  # fmt: skip


FINETUNING: dict[str, Any] = {"tf": "log", "steps": 1000}
_PAPER = {"tf": "count", "baseline": "batch", "reward_sigma": 80.0, "cooldown": 0.0}
PRESETS: dict[str, dict[str, Any]] = {
    "imagenet64": {**_PAPER, "batch_size": 32, "learning_rate": 8e-6},
    "bedroom256": {**_PAPER, "batch_size": 128, "learning_rate": 1e-5},
}


def _published(size: int, widths: tuple[int, ...], layers: int, time: str) -> dict[str, Any]:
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


NETWORKS: dict[str, dict[str, Any]] = {
    "small": {
        "sample_size": 64,
        "block_out_channels": (16, 32, 64, 64),
        "layers_per_block": 1,
        "down_block_types": ("DownBlock2D",) * 4,
        "up_block_types": ("UpBlock2D",) * 4,
        "attention_head_dim": 32,
        "norm_num_groups": 4,
        "resnet_time_scale_shift": "scale_shift",
    },
    "imagenet64": {
        **_published(64, (192, 384, 576, 768), 3, "scale_shift"),
        "attn_norm_num_groups": 32,
    },
    "bedroom256": _published(256, (256, 256, 512, 512, 1024, 1024), 2, "default"),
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
