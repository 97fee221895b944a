"""`cige study`."""

import argparse
import json
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from cige_fast.base.checks import as_integer
from cige_fast.base.extras import require
from cige_fast.cli.common import (
    make_backbone,
    make_reward,
)
from cige_fast.data.sources import Item, pair_images
from cige_fast.metrics import alignment
from cige_fast.metrics.backbones import Backbone
from cige_fast.metrics.captions import read_prompts, texts_of
from cige_fast.metrics.evaluation import distinct_images
from cige_fast.report import figures
from cige_fast.reward import Reward
from cige_fast.rl.model import PIPELINE_FILE
from cige_fast.studies import correlation, disturbance, sample_size, settings

Measure = Callable[[argparse.Namespace, Reward], dict[str, Any]]


def _run(study: ModuleType, measure: Measure, args: argparse.Namespace) -> None:
    figures.check_picture(args.output)
    require("matplotlib", "metrics")
    as_integer(args.seed, "--seed", 0, 2**62)
    reward = make_reward(args)
    results = {**measure(args, reward), "signature": reward.signature}
    about = [results[name] for name in ("signature", "backbone", "clip") if results.get(name)]
    print(json.dumps(results) if args.json else "\n".join([study.table(results), "", *about]))
    figures.save_figure(study.draw(results), args.output, reward.signature)
    print(f"wrote {args.output}", file=sys.stderr)


def _images(source: str) -> list[Item]:
    return [item for _, item in distinct_images(source)]


def _backbone(args: argparse.Namespace) -> Backbone | None:
    return None if args.cige_only else make_backbone(args)


def _disturbance(args: argparse.Namespace, reward: Reward) -> dict[str, Any]:
    named, others, text = distinct_images(args.photos), _images(args.other), None
    if args.captions:
        captions = texts_of(read_prompts(args.captions, named)[0], named)
        text = alignment.Clip(args.clip, args.device), captions
    photos, backbone = [item for _, item in named], _backbone(args)
    results = disturbance.measure(photos, others, reward, backbone, text, args.seed)
    return results | {"backbone": backbone and backbone.name, "clip": text and text[0].name}


def _sample_size(args: argparse.Namespace, reward: Reward) -> dict[str, Any]:
    references, generated = _images(args.photos), None
    if args.generated:
        pairs = pair_images(args.generated, args.photos).values()
        generated, references = [ours for ours, _ in pairs], [theirs for _, [theirs] in pairs]
    backbone = _backbone(args)
    results = sample_size.measure(references, generated, reward, backbone, args.repeats, args.seed)
    return results | {"backbone": backbone and backbone.name}


def _correlation(args: argparse.Namespace, reward: Reward) -> dict[str, Any]:
    correlation.check_folders(args.folders)
    backbone = make_backbone(args)
    if Path(args.folders[0], PIPELINE_FILE).is_file():
        count = as_integer(args.count, "--count", 2, 10**7)
        points = correlation.of_models(
            args.folders, args.reference, args.real, reward, backbone, count, args.seed, args.device
        )
    else:
        points = correlation.of_samples(args.folders, args.reference, reward, backbone)
    return correlation.measure(points, backbone.distance_name) | {"backbone": backbone.name}


def _settings(args: argparse.Namespace, reward: Reward) -> dict[str, Any]:
    return settings.measure(
        _images(args.photos), args.corpus and _images(args.corpus), reward, args.seed
    )


def run_disturbance(args: argparse.Namespace) -> None:
    _run(disturbance, _disturbance, args)


def run_sample_size(args: argparse.Namespace) -> None:
    _run(sample_size, _sample_size, args)


def run_correlation(args: argparse.Namespace) -> None:
    _run(correlation, _correlation, args)


def run_settings(args: argparse.Namespace) -> None:
    _run(settings, _settings, args)
