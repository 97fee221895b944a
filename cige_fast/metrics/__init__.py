"""Standard metrics for generated images, as docs/reference/standard-metrics.md defines them."""

from cige_fast.metrics.backbones import load_backbone
from cige_fast.metrics.frechet import Statistics, frechet_distance
from cige_fast.metrics.inception_score import inception_score
from cige_fast.metrics.pixels import psnr, ssim
from cige_fast.metrics.precision_recall import precision_recall

__all__ = [
    "Statistics",
    "frechet_distance",
    "inception_score",
    "load_backbone",
    "precision_recall",
    "psnr",
    "ssim",
]
