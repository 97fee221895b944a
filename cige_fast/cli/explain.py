"""`cige explain`."""

import argparse
import sys

import numpy as np
from PIL import Image, ImageDraw, ImageFont
from torch import Tensor

from cige_fast.cli.common import make_reward
from cige_fast.data.files import read_image
from cige_fast.report.figures import check_picture, save_picture

SIDE, MARGIN = 512, 32
TINT = np.array([255, 0, 160])


def _tinted(pixels: np.ndarray, agreement: Tensor) -> Image.Image:
    share = Image.fromarray(0.6 * (1 - agreement.numpy())).resize(
        (SIDE, SIDE), Image.Resampling.NEAREST
    )
    picture, weight = (
        np.asarray(Image.fromarray(pixels).resize((SIDE, SIDE))),
        np.asarray(share)[..., None],
    )
    return Image.fromarray(((1 - weight) * picture + weight * TINT).round().astype(np.uint8))


def run(args: argparse.Namespace) -> None:
    check_picture(args.output)
    pair, reward = [read_image(args.generated), read_image(args.reference)], make_reward(args)
    score, maps = float(reward(pair[:1], pair[1:])), reward.agreement(pair[:1], pair[1:])
    sheet = Image.new("RGB", (2 * SIDE + 8, SIDE + MARGIN), "white")
    labels = (
        f"generated: CIGE {score:.3f}",
        "reference (pink: blocks that the other image has more or less often)",
    )
    for left, pixels, agreement, label in zip((0, SIDE + 8), pair, maps, labels, strict=True):
        sheet.paste(_tinted(pixels, agreement[0]), (left, MARGIN))
        ImageDraw.Draw(sheet).text((left + 4, 8), label, "black", ImageFont.load_default(15))
    save_picture(sheet, args.output, reward.signature)
    print(f"wrote {args.output}: CIGE {score:.4f}", file=sys.stderr)
