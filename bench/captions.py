"""The metrics of text on real photos, with their own captions and with other photos'."""

import argparse
from pathlib import Path
from statistics import fmean

import numpy as np
import torch

from cige_fast.base.choices import CLIP, DETECTOR, DETECTOR_THRESHOLD
from cige_fast.cli.device import resolve_device
from cige_fast.cli.parsers.options import add_device
from cige_fast.data.batches import one_pass
from cige_fast.data.sources import read_source
from cige_fast.metrics import alignment, objects
from cige_fast.metrics.captions import Prompt, read_prompts
from cige_fast.report.tables import markdown

METRICS = "SOA-I", "SOA-C", "counting", "CLIPScore", "R-precision", "position"


def main(args: argparse.Namespace) -> None:
    """Prints a row of the metrics for each way to give the photos their prompts."""
    args.device = resolve_device(args.device)
    images = read_source(args.photos).entries
    prompts, pool = read_prompts(args.captions, images)
    clip = alignment.Clip(args.clip, args.device)
    detector = objects.Detector(DETECTOR, DETECTOR_THRESHOLD, args.device)
    seen = one_pass(
        [image.item for image in images], {"clip": clip, "detector": detector}, "photos"
    )
    embeddings = torch.cat(seen["clip"])
    found = [counts for batch in seen["detector"] for counts in batch]

    def row(name: str, given: list[Prompt]) -> list[str]:
        cases = objects.object_cases([prompt.classes() for prompt in given], found)
        errors = objects.counting_errors([prompt.stated_counts() for prompt in given], found)
        values = [
            100 * fmean(case.found for case in cases),
            fmean(objects.accuracy_by_class(cases).values()),
            fmean(errors.values()),
        ]
        if all(captions := [prompt.captions for prompt in given]):
            values.append(alignment.clip_scores(clip, embeddings, captions).mean())
            values.append(alignment.r_precision(clip, embeddings, captions, pool, 0).mean())
            values.append(
                fmean(alignment.positional_alignment(clip, embeddings, captions).values())
            )
        cells = [f"{value:.3g}" for value in values]
        return [name, *cells, *[""] * (len(METRICS) - len(cells))]

    shuffled = [prompts[i] for i in np.random.default_rng(0).permutation(len(prompts))]
    rows = [row("own captions", prompts), row("shuffled captions", shuffled)]
    if args.instances:
        rows.append(row("labelled boxes", read_prompts(args.instances, images)[0]))
    print(markdown(["", *METRICS], rows))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--photos", metavar="FOLDER", required=True, help="the photos to measure")
    parser.add_argument(
        "--captions",
        metavar="FILE",
        type=Path,
        required=True,
        help="their captions, in COCO's format",
    )
    parser.add_argument(
        "--instances", metavar="FILE", type=Path, help="their labelled boxes, in COCO's format"
    )
    parser.add_argument("--clip", default=CLIP, help="the model that embeds images and captions")
    add_device(parser)
    main(parser.parse_args())
