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
METRICS = (
    "fid",
    "is",
    "precision",
    "recall",
    "cige",
    "clipscore",
    "r-precision",
    "position",
    "soa",
    "counting",
    "physical",
)
