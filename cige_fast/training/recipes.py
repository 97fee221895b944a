"""The settings of a tokenizer's training."""

from dataclasses import dataclass

from cige_fast.base.settings import Settings, setting


@dataclass(frozen=True)
class TokenizerRecipe(Settings):
    """The settings of a VQ-VAE's training."""

    steps: int = setting(12000, "optimiser steps", 1, 10**8)
    # The batch is coded as one JPEG, whose height is limited.
    batch_size: int = setting(32, "crops a step", 2, 1000)
    learning_rate: float = setting(2e-3, "the peak learning rate of AdamW")
    codebook_size: int = setting(8192, "how many codes the tokenizer has", 2, 2**18)
    commitment: float = setting(0.25, "weight of the loss that draws latents to their codes")
    steadiness: float = setting(0.1, "weight of the loss that keeps tokens under slight damage")
    spread: float = setting(0.5, "weight of the loss on correlated latents")
    haze: float = setting(0.6, "the largest share of noise that is blended into a crop's twin")
    perceptual_model: str = setting("microsoft/resnet-50", "the ResNet of the perceptual loss")
    seed: int = setting(0, "the seed of the weights and the crops", 0, 2**64 - 1)


@dataclass(frozen=True)
class DistillationRecipe(Settings):
    """The settings of a perceptual tokenizer's training."""

    teacher: str = setting(
        "timm/mobilenetv3_large_100.ra_in1k", "the timm network whose features the student learns"
    )
    steps: int = setting(26000, "optimiser steps", 1, 10**8)
    learning_rate: float = setting(5e-3, "the peak learning rate of the convolutions")
    codebook_size: int = setting(1024, "how many codes the tokenizer has", 192, 2**15)
    fitting_pictures: int = setting(2000, "pictures that the codebook is fitted to", 16, 10**5)
    index_pictures: int = setting(8000, "pictures in the tokenizer's index", 2, 10**7)
    seed: int = setting(0, "the seed of the weights and the pictures", 0, 2**64 - 1)
