"""`cige compare`."""

import argparse
import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from cige_fast.bank import Bank
from cige_fast.base import ranks
from cige_fast.base.scalars import as_integer
from cige_fast.cli.common import make_reward, pair_up, read_references
from cige_fast.cli.printing import INTERVAL, as_json, counted, interval_text, print_table, remark
from cige_fast.data.sources import Pair, Pairing, manifest, read_pairs
from cige_fast.metrics.paired import BOUNDS, PairScorer
from cige_fast.metrics.ranking import Standing, by_reference, difference, standings
from cige_fast.metrics.readings import read_all
from cige_fast.report.statistics import Estimate, p_value_text
from cige_fast.report.tables import Strong

DECIMALS = {"cige": 4, "psnr": 2, "ssim": 4}


@dataclasses.dataclass(frozen=True)
class Comparison:
    """Each metric's standing for each model. `lead` is the first metric's A - B, of two models."""

    names: Sequence[str]
    rules: Sequence[str]
    metrics: dict[str, list[Standing]]
    lead: Estimate | None
    count: int
    unit: str
    signature: str | None
    skipped: list[str]


def run(args: argparse.Namespace) -> None:
    """Scores every model against the same references, and prints the table."""
    names = args.names or args.models
    if len(names) != len(args.models):
        raise ValueError(f"--names gives {len(names)} for {counted(len(args.models), 'model')}")
    seed = as_integer(args.seed, "--seed", 0, 2**62)
    metrics = sorted(dict.fromkeys(args.metrics), key=lambda name: name != "cige")
    pairings, bank = _pair_models(args)
    reward = make_reward(args, bank) if "cige" in metrics else None
    pairs = [pair for pairing in pairings for pair in pairing.pairs]
    scorer = PairScorer(pairs, metrics, reward, bank)
    for name, pairing in zip(names, pairings, strict=True):
        remark(f"paired {name} {pairing.rule}")
    unreadable = read_all([scorer], "scoring", args.skip_unreadable)
    if ranks.rank() > 0:
        return

    scores = scorer.scores()
    groups = [[pair.group for pair in pairing.pairs] for pairing in pairings]
    tables = {name: by_reference(values, groups) for name, values in scores.values.items()}
    first = tables[metrics[0]]
    comparison = Comparison(
        names=names,
        rules=[pairing.rule for pairing in pairings],
        metrics={name: standings(values, BOUNDS[name], seed) for name, values in tables.items()},
        lead=difference(first[0], first[1], BOUNDS[metrics[0]], seed) if len(names) == 2 else None,
        count=first.shape[1],
        unit="prompt" if any(pairing.grouped for pairing in pairings) else "image",
        signature=None if reward is None else reward.signature,
        skipped=unreadable.names,
    )
    remark(scores.note)
    if args.json:
        print(as_json(_summary(comparison)))
    elif args.format == "csv":
        print_table(*_csv_table(comparison), "csv", _footer(comparison))
    else:
        print_table(*_table(comparison), args.format, _footer(comparison))


def _pair_models(args: argparse.Namespace) -> tuple[list[Pairing], Bank | None]:
    """Each model's pairs, in which equal groups have the same references."""
    references = None if args.reference is None else read_references(args.reference, args)
    bank = references if isinstance(references, Bank) else None
    pairings = []
    manifests = [model for model in args.models if manifest.is_pairs(Path(model))]
    if manifests and bank is not None:
        raise ValueError(f"{manifests[0]} names its own references, so it cannot take a bank's")
    for model in args.models:
        if model in manifests:
            pairings.append(read_pairs(model, args.key, missing_ok=args.skip_unreadable))
        elif references is None:
            raise ValueError(f"{model} does not name its references; give --reference")
        else:
            pairings.append(pair_up(model, references, args))
    # Models that were paired by different rules may call one group by different names.
    if manifests or (bank is None and len({pairing.rule for pairing in pairings}) > 1):
        pairings = [
            dataclasses.replace(pairing, pairs=[_by_real_files(pair) for pair in pairing.pairs])
            for pairing in pairings
        ]
    _check_same_references(args.models, pairings)
    return pairings, bank


def _by_real_files(pair: Pair) -> Pair:
    """The pair, grouped by its references' own paths, which manifests may spell in any way."""
    files = tuple(item.resolve() if isinstance(item, Path) else item for item in pair.references)
    return dataclasses.replace(pair, references=files, group=" | ".join(sorted(map(str, files))))


def _check_same_references(models: Sequence[str], pairings: Sequence[Pairing]) -> None:
    groups = [{pair.group for pair in pairing.pairs} for pairing in pairings]
    every = set().union(*groups)
    for model, own in zip(models, groups, strict=True):
        if missing := every - own:
            raise ValueError(
                f"{model} has no image for {len(missing)} of the references that another model "
                f"has one for, such as {min(missing)!r}"
            )


def _figures(standing: Standing) -> dict[str, Any]:
    test = standing.against_best
    return {
        "mean": standing.estimate.mean,
        "interval": standing.estimate.interval,
        "best": test is None,
        "difference": test and test.mean,
        "difference_interval": test and test.interval,
        "p_value": test and test.p_value,
    }


def _summary(comparison: Comparison) -> dict[str, Any]:
    models = []
    for number, name in enumerate(comparison.names):
        figures = {metric: _figures(some[number]) for metric, some in comparison.metrics.items()}
        first = next(iter(figures.values()))
        rule = comparison.rules[number]
        models.append({"name": name, **first, "paired": rule, "metrics": figures})
    summary: dict[str, Any] = {}
    if lead := comparison.lead:
        summary = {
            "mean_a": models[0]["mean"],
            "mean_b": models[1]["mean"],
            "difference": lead.mean,
            "interval": lead.interval,
            "p_value": lead.p_value,
        }
    return summary | {
        "count": comparison.count,
        "signature": comparison.signature,
        "skipped": comparison.skipped,
        "models": models,
    }


def _table(comparison: Comparison) -> tuple[list[str], list[list[object]]]:
    header = ["model"]
    rows: list[list[object]] = [[name] for name in comparison.names]
    for metric, column in comparison.metrics.items():
        header += [metric.upper(), INTERVAL, "p vs best"]
        style = f".{DECIMALS[metric]}f"
        for row, standing in zip(rows, column, strict=True):
            mean = format(standing.estimate.mean, style)
            interval = interval_text(standing.estimate.interval, style)
            if (test := standing.against_best) is None:
                row += [Strong(mean), interval, None]
            else:
                p_value = None if test.p_value is None else p_value_text(test.p_value)
                row += [mean, interval, p_value]
    return header, rows


def _csv_table(comparison: Comparison) -> tuple[list[str], list[list[object]]]:
    """One unrounded number a cell."""
    header = ["model"]
    rows: list[list[object]] = [[name] for name in comparison.names]
    for metric, column in comparison.metrics.items():
        header += [metric, *(f"{metric}_{part}" for part in ("low", "high", "difference", "p"))]
        for row, standing in zip(rows, column, strict=True):
            figures = _figures(standing)
            low, high = figures["interval"] or (None, None)
            row += [figures["mean"], low, high, figures["difference"], figures["p_value"]]
    return header, rows


def _footer(comparison: Comparison) -> list[str]:
    lines = [f"over {counted(comparison.count, comparison.unit)}"]
    if lead := comparison.lead:
        metric = next(iter(comparison.metrics))
        style = f"+.{DECIMALS[metric]}f"
        line = f"{metric.upper()} of {' - '.join(comparison.names)} = {lead.mean:{style}}"
        if lead.interval:
            line += f" ({INTERVAL} {interval_text(lead.interval, style)})"
        if lead.p_value is not None:
            line += f", p = {p_value_text(lead.p_value)}"
        lines.append(line)
    if comparison.signature:
        lines.append(comparison.signature)
    return lines
