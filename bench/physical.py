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
from cige_fast.physical.scorer import assess
from tests import people

POSES, NEW_POSES, NEW_FIGURES = range(50), range(1000, 1050), 300


def main(recipe: Recipe, count: int, device: torch.device, folder: Path) -> None:
    pictures = recipe.method != "parts"
    labels = people.write(folder / "figures", count, POSES, pictures=pictures)
    start = time.perf_counter()
    report = train(labels, folder / "scorer", recipe, device)
    report["seconds"] = time.perf_counter() - start
    with people.write(
        folder / "new", NEW_FIGURES, NEW_POSES, pictures=pictures, seed=1
    ).open() as file:
        rows = list(csv.DictReader(file))
    scorer, files = (
        Scorer(folder / "scorer", device=device),
        [folder / "new" / row["image"] for row in rows],
    )
    scores = torch.cat([scorer(some) for some in in_runs(files)])
    report["new poses"] = assess([int(row["label"]) for row in rows], scores)
    report["defects caught"] = {
        defect: float((scores[[row["defect"] == defect for row in rows]] <= 50).double().mean())
        for defect in people.DEFECTS
    }
    print(json.dumps(report, indent=1))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, required=True, help="figures, before the split")
    add_settings(parser, Recipe)
    add_device(parser)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        main(make_settings(Recipe, args), args.count, resolve_device(args.device), Path(name))
