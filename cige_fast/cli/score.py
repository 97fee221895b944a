"""`cige score`."""

import argparse
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any, cast

import numpy as np
from torch import Tensor

from cige_fast.bank import Bank
from cige_fast.base import ranks, storage
from cige_fast.cli.common import make_reward, pair_up, read_references
from cige_fast.cli.printing import INTERVAL, as_json, counted, interval_text, remark
from cige_fast.data.files import read_any
from cige_fast.data.sources import Pair, Pairing, manifest, read_pairs
from cige_fast.metrics.paired import BOUNDS, PairScorer
from cige_fast.metrics.readings import read_all
from cige_fast.report import outputs, page
from cige_fast.report.panels import Panel
from cige_fast.report.statistics import Estimate, bootstrap
from cige_fast.report.tables import table
from cige_fast.reward import Reward

COLUMNS = ("name", "score", "reference", "prompt")
SCORES = outputs.Kind(
    "a file of scores",
    {
        # Release 0.2.0 wrote the first two columns, and only prompts add the last.
        ".csv": outputs.csv_headed(COLUMNS[:2], COLUMNS[:3], COLUMNS),
        ".json": outputs.json_with("mean", "signature", "scores"),
    },
)
PAGE = outputs.Kind("a report", {".html": outputs.marked(page.MARK)})
SHOWN_PROMPTS = 10  # of the worst, and of the best


@dataclass(frozen=True)
class Run:
    """The pairs that were scored, and what scored them."""

    pairing: Pairing
    scores: list[float]
    estimate: Estimate
    skipped: list[str]
    note: str | None
    reward: Reward
    bank: Bank | None

    def headline(self) -> str:
        """The mean, its interval and what it is the mean of."""
        interval = interval_text(self.estimate.interval)
        spread = f" ({INTERVAL} {interval})" if interval else ""
        count = counted(len(self.scores), "pair")
        if self.pairing.grouped:
            prompts = counted(len(self.prompts()), "prompt")
            count = f"{counted(len(self.scores), 'sample')} of {prompts}"
        return f"CIGE {self.estimate.mean:.4f}{spread} over {count}"

    def prompts(self) -> list[page.PromptMean]:
        """Each prompt's mean, or none if the pairs are not by prompt."""
        if not self.pairing.grouped:
            return []
        scores: dict[str, list[float]] = {}
        for pair, score in zip(self.pairing.pairs, self.scores, strict=True):
            scores.setdefault(pair.group, []).append(score)
        return [page.PromptMean(prompt, fmean(some), len(some)) for prompt, some in scores.items()]

    def extreme_prompts(self) -> list[page.PromptMean]:
        """The worst prompts and the best, from the lowest mean up."""
        prompts = self.prompts()
        worst, best = page.extremes([prompt.mean for prompt in prompts], SHOWN_PROMPTS)
        return [prompts[place] for place in (*worst, *reversed(best))]


def run(args: argparse.Namespace) -> None:
    """Scores the pairs, writes the files that were asked for, and only then prints."""
    pairing, bank = _read_pairs(args)
    with outputs.claim(args.output, SCORES), outputs.claim(args.report, PAGE):
        reward = make_reward(args, bank)
        scorer = PairScorer(pairing.pairs, ["cige"], reward, bank)
        remark(f"paired {pairing.rule}")
        unreadable = read_all([scorer], "scoring", args.skip_unreadable)
        if ranks.rank() > 0:
            return
        found = scorer.scores()
        pairing = pairing.without(unreadable)
        scores = found.values["cige"][found.scored]
        groups = [pair.group for pair in pairing.pairs] if pairing.grouped else None
        result = Run(
            pairing=pairing,
            scores=scores.tolist(),
            estimate=bootstrap(scores, BOUNDS["cige"], groups=groups),
            skipped=unreadable.names,
            note=found.note,
            reward=reward,
            bank=bank,
        )
        try:
            _write_files(result, args.output, args.report)
        finally:  # a full disk must not lose the result as well
            remark(found.note)
            print(as_json(_summary(result)) if args.json else _text(result))


def _read_pairs(args: argparse.Namespace) -> tuple[Pairing, Bank | None]:
    if args.reference is not None:
        references = read_references(args.reference, args)
        bank = references if isinstance(references, Bank) else None
        return pair_up(args.generated, references, args), bank
    if Path(args.generated).suffix.lower() not in manifest.EXTENSIONS:
        raise ValueError("give GENERATED and REFERENCE, or one CSV or JSON Lines manifest")
    return read_pairs(args.generated, args.key, missing_ok=args.skip_unreadable), None


def _write_files(result: Run, scores: Path | None, report: Path | None) -> None:
    if scores:
        is_csv = scores.suffix.lower() == ".csv"
        _write(scores, _csv(result) if is_csv else as_json(_summary(result)))
    if report:
        _write(report, _page(result))


def _write(path: Path, text: str) -> None:
    with storage.replacing(path) as temporary:
        temporary.write_bytes(f"{text}\n".encode(errors="backslashreplace"))


def _summary(result: Run) -> dict[str, Any]:
    names = [pair.name for pair in result.pairing.pairs]
    summary: dict[str, Any] = {
        "mean": result.estimate.mean,
        "interval": result.estimate.interval,
        "count": len(names),
        "signature": result.reward.signature,
        "paired": result.pairing.rule,
        "skipped": result.skipped,
        "scores": dict(zip(names, result.scores, strict=True)),
    }
    if prompts := result.prompts():
        summary["prompts"] = {row.prompt: {"mean": row.mean, "count": row.count} for row in prompts}
    return summary


def _text(result: Run) -> str:
    lines = [result.headline(), result.reward.signature]
    if shown := result.extreme_prompts():
        rows = [[f"{row.mean:.4f}", row.count, row.prompt] for row in shown]
        lines += ["", table(["CIGE", "samples", "prompt"], rows)]
        if len(shown) < len(result.prompts()):
            lines.append(f"These are the {SHOWN_PROMPTS} worst and best; --json gives them all.")
    return "\n".join(lines)


def _csv(result: Run) -> str:
    columns = COLUMNS if result.pairing.grouped else COLUMNS[:3]
    rows = (
        [pair.name, score, " | ".join(_reference_names(pair)), pair.group][: len(columns)]
        for pair, score in zip(result.pairing.pairs, result.scores, strict=True)
    )
    # Without the byte-order mark, spreadsheets misread accents.
    return "\ufeff" + table(columns, rows, "csv")


def _reference_names(pair: Pair) -> list[str]:
    return [str(item) for item in pair.references] or [f"bank[{pair.group}]"]


def _page(result: Run) -> str:
    facts = [result.reward.signature, f"paired {result.pairing.rule}"]
    if result.skipped:
        facts.append(f"{counted(len(result.skipped), 'unreadable image')} left out")
    if result.note:
        facts.append(result.note)
    worst, best = page.extremes(result.scores, page.SHOWN)
    return page.render(
        headline=result.headline(),
        facts=facts,
        scores=np.array(result.scores),
        prompts=result.extreme_prompts(),
        worst=[_example(result, number) for number in worst],
        best=[_example(result, number) for number in best],
    )


def _example(result: Run, number: int) -> page.Example:
    """A pair as the page shows it: against the first of its references, if it has several."""
    pair = result.pairing.pairs[number]
    generated = read_any(pair.generated)
    if result.bank is None:
        reference = read_any(pair.references[0])
        count = len(pair.references)
        ours, theirs = result.reward.agreement([generated], [reference])
        reference_panel = Panel(reference, theirs[0].numpy())
    else:
        grids = cast(Tensor, result.bank[[pair.group]].items)
        count = len(grids)
        ours, _ = result.reward.agreement([generated], grids[:1])
        reference_panel = None
    others = f", the first of the {count} references that the score is the mean over"
    return page.Example(
        name=pair.name,
        score=result.scores[number],
        generated=Panel(generated, ours[0].numpy()),
        reference=reference_panel,
        reference_name=_reference_names(pair)[0] + (others if count > 1 else ""),
        prompt=pair.group if result.pairing.grouped else None,
    )
