"""Any set of metrics, from one pass over the images."""

from collections.abc import Sequence
from typing import Any

from cige_fast.base import ranks
from cige_fast.base.choices import (
    ALIGNMENT_METRICS,
    DISTRIBUTION_METRICS,
    METRICS,
    OBJECT_METRICS,
    PAIR_METRICS,
)
from cige_fast.metrics import families
from cige_fast.metrics.inputs import Inputs
from cige_fast.metrics.readings import read_all


def evaluate(inputs: Inputs, metrics: Sequence[str] | None = None) -> dict[str, Any] | None:
    """The count, and each figure's `value` with what it was measured `by`.

    By default the metrics are the usual ones that the inputs and the backbone allow. Only the
    first process gets the result.
    """
    chosen = _families(inputs, metrics)
    unreadable = read_all(
        [family.reader for family in chosen], "evaluating", inputs.skip_unreadable
    )
    if ranks.rank() > 0:
        return None
    count = len(unreadable.kept(inputs.generated_images.items))
    figures = dict(figure for family in chosen for figure in family.figures(unreadable))
    return {"count": count, "metrics": figures, "skipped": unreadable.names}


def _usual_metrics(inputs: Inputs) -> list[str]:
    metrics: list[str] = []
    if inputs.reference:
        metrics += DISTRIBUTION_METRICS
    if inputs.captions:
        metrics.append("clipscore")
    if inputs.scorer:
        metrics.append("physical")
    return metrics


def _families(inputs: Inputs, named: Sequence[str] | None) -> list[families.Family]:
    metrics = _usual_metrics(inputs) if named is None else named
    if not metrics:
        raise ValueError("give a reference, captions or the names of metrics")
    if unknown := [name for name in metrics if name not in METRICS]:
        raise ValueError(f"{unknown[0]!r} is not among the metrics {', '.join(METRICS)}")

    def among(family: Sequence[str]) -> list[str]:
        return [name for name in family if name in metrics]

    chosen: list[families.Family] = []
    if asked := among(DISTRIBUTION_METRICS):
        chosen.append(families.Distribution(inputs, asked, strict=named is not None))
    if asked := among(PAIR_METRICS):
        chosen.append(families.Paired(inputs, asked))
    if asked := among(ALIGNMENT_METRICS):
        chosen.append(families.Alignment(inputs, asked))
    if asked := among(OBJECT_METRICS):
        chosen.append(families.Objects(inputs, asked))
    if "physical" in metrics:
        chosen.append(families.Physical(inputs))
    return chosen
