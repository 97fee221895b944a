"""`cige score`."""

import argparse
import csv
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from cige_fast.base import ranks, storage
from cige_fast.cli.common import make_reward, score_pairs
from cige_fast.data.sources import Item, manifest, pair_images
from cige_fast.report.outputs import check_output
from cige_fast.report.statistics import LEVEL, bootstrap

RESAMPLES = 2000
HEADER = "name,score"
STARTS = {".csv": f"\ufeff{HEADER}", ".json": '{"mean": '}  # how each kind of output begins


def _holds_scores(path: Path) -> bool:
    start = STARTS[path.suffix.lower()].encode()
    with path.open("rb") as file:
        return start.startswith(file.read(len(start)))


def _write(path: Path, result: Mapping[str, Any]) -> None:
    as_csv = path.suffix.lower() == ".csv"
    # Without the byte-order mark, spreadsheets misread accents.
    encoding = "utf-8-sig" if as_csv else "utf-8"
    with (
        storage.replacing(path) as temporary,
        temporary.open("w", encoding=encoding, errors="backslashreplace", newline="") as file,
    ):
        if as_csv:
            # The apostrophe stops a spreadsheet from running a name as a formula.
            rows = (
                ("'" * name.startswith(tuple("=+-@\t\r")) + name, score)
                for name, score in result["scores"].items()
            )
            csv.writer(file).writerows([HEADER.split(","), *rows])
        else:
            print(json.dumps(result), file=file)


def run(args: argparse.Namespace) -> None:
    if args.reference is None and args.generated.suffix.lower() not in manifest.EXTENSIONS:
        raise ValueError("give GENERATED and REFERENCE, or one CSV or JSON Lines manifest")
    pairs: Mapping[str, tuple[Item, Sequence[Item]]] = (
        manifest.pairs(args.generated)
        if args.reference is None
        else pair_images(args.generated, args.reference)
    )
    if args.output:
        check_output(args.output, _holds_scores, "does not hold scores", list(STARTS))
    reward = make_reward(args)
    scores = score_pairs(reward, list(pairs.values()))
    if ranks.rank() > 0:
        return
    estimate = bootstrap(np.array(scores), (0, 1), RESAMPLES)
    mean = estimate.mean
    low, high = estimate.interval or (0, 1)
    result = {
        "mean": mean,
        "interval": [low, high],
        "count": len(scores),
        "signature": reward.signature,
        "scores": dict(zip(pairs, scores, strict=True)),
    }
    if args.json:
        print(json.dumps(result))
    else:
        count = f"{len(scores)} pair{'s' * (len(scores) > 1)}"
        print(f"CIGE {mean:.4f} ({LEVEL:.0%} interval {low:.4f} to {high:.4f}) over {count}")
        print(reward.signature)
    if args.output:
        _write(args.output, result)
