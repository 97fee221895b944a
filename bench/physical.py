"""Trains a physical scorer on drawn figures, and tests it on poses that it has not seen."""

import argparse
import csv
import json
import tempfile
import time
from pathlib import Path

import torch

from cige_fast.cli.common import make_settings
from cige_fast.cli.device import resolve_device
from cige_fast.cli.parsers.options import add_device, add_settings
from cige_fast.data.batches import in_runs
from cige_fast.physical import Recipe, Scorer, train
from cige_fast.physical.assessment import THRESHOLD, assess
from tests import people

POSES = range(50)
NEW_POSES = range(1000, 1050)
NEW_FIGURES = 300


def main(recipe: Recipe, count: int, device: torch.device, folder: Path) -> None:
    """Prints the training's report as JSON, with the figures on new poses added."""
    pictures = recipe.method != "parts"
    labels = people.write(folder / "figures", count, POSES, pictures=pictures)
    start = time.perf_counter()
    report = train(labels, folder / "scorer", recipe, device)
    report["seconds"] = time.perf_counter() - start
    new_labels = people.write(folder / "new", NEW_FIGURES, NEW_POSES, pictures=pictures, seed=1)
    with new_labels.open() as file:
        rows = list(csv.DictReader(file))
    scorer = Scorer(folder / "scorer", device=device)
    files = [folder / "new" / row["image"] for row in rows]
    scores = torch.cat([scorer(some) for some in in_runs(files)])
    truth = [int(row["label"]) for row in rows]
    report["new poses"] = assess(truth, scores, groups=[row["group"] for row in rows])
    report["defects caught"] = {}
    for defect in people.DEFECTS:
        of_defect = scores[[row["defect"] == defect for row in rows]]
        report["defects caught"][defect] = float((of_defect <= THRESHOLD).double().mean())
    print(json.dumps(report, indent=1))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--count", type=int, required=True, help="how many figures to draw, before the split"
    )
    add_settings(parser, Recipe)
    add_device(parser)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        main(make_settings(Recipe, args), args.count, resolve_device(args.device), Path(name))
