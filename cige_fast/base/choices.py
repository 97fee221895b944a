"""The choices and defaults that the library shares with the command's parsers."""

from typing import Literal

Backend = Literal["auto", "reference", "cpp", "triton"]
Precision = Literal["fp32", "bf16"]
TermFrequency = Literal["count", "log", "binary"]
TableFormat = Literal["text", "markdown", "csv", "latex"]

INCEPTION = "inception-v3"
CLIP = "openai/clip-vit-base-patch32"
DETECTOR = "facebook/detr-resnet-50"
DETECTOR_THRESHOLD = 0.5

PAIR_METRICS = ("cige", "psnr", "ssim")
DISTRIBUTION_METRICS = ("fid", "is", "precision", "recall")
ALIGNMENT_METRICS = ("clipscore", "r-precision", "position")
OBJECT_METRICS = ("soa", "counting")
METRICS = (*DISTRIBUTION_METRICS, *PAIR_METRICS, *ALIGNMENT_METRICS, *OBJECT_METRICS, "physical")
