"""`cige explain`."""

import argparse
import sys

from cige_fast.cli.common import make_reward
from cige_fast.cli.printing import remark
from cige_fast.data.files import read_image
from cige_fast.metrics.paired import shrinking_note
from cige_fast.report import outputs
from cige_fast.report.figures import PICTURE, save_picture
from cige_fast.report.panels import Panel, sheet


def run(args: argparse.Namespace) -> None:
    """Draws two images with their maps of agreement."""
    with outputs.claim(args.output, PICTURE):
        generated = read_image(args.generated)
        reference = read_image(args.reference)
        reward = make_reward(args)
        score = float(reward([generated], [reference]))
        ours, theirs = reward.agreement([generated], [reference])
        picture = sheet(
            Panel(generated, ours[0].numpy()), Panel(reference, theirs[0].numpy()), score
        )
        save_picture(picture, args.output, reward.signature)
    remark(shrinking_note(reward, [generated.shape, reference.shape]))
    print(f"wrote {args.output}: CIGE {score:.4f}", file=sys.stderr)
