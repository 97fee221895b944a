"""One self-contained page on a run's scores. Its size does not grow with their number."""

import base64
import io
from collections.abc import Sequence
from dataclasses import dataclass

import jinja2
import numpy as np
from PIL import Image

from cige_fast.report.panels import COLOURS, SCALE_ENDS, Panel
from cige_fast.report.tables import printable

MARK = '<meta name="generator" content="cige_fast">'  # in page.html
SHOWN = 6  # of the worst pairs, and of the best
_BINS = 40
# With these, even pictures and maps of pure noise leave the page under 10 MB.
_PICTURE_SIDE = 448
_MAP_SIDE = 192
_JPEG_QUALITY = 85
_LONGEST_TEXT = 400


@dataclass(frozen=True)
class Example:
    """A pair to show. A bank holds no picture of a reference, so its panel is None."""

    name: str
    score: float
    generated: Panel
    reference: Panel | None
    reference_name: str
    prompt: str | None


@dataclass(frozen=True)
class PromptMean:
    """The mean score of a prompt's samples."""

    prompt: str
    mean: float
    count: int


def extremes(scores: Sequence[float] | np.ndarray, most: int) -> tuple[list[int], list[int]]:
    """The places of the worst and of the best scores, the most extreme first, and none twice."""
    order = np.argsort(scores, kind="stable").tolist()
    worst = order[: min(most, (len(order) + 1) // 2)]
    best = order[len(worst) :][::-1][:most]
    return worst, best


def render(
    *,
    headline: str,
    facts: Sequence[str],
    scores: np.ndarray,
    prompts: Sequence[PromptMean],
    worst: Sequence[Example],
    best: Sequence[Example],
) -> str:
    """The page's HTML. It has no script, and loads nothing."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("cige_fast.report", ""),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"picture": _picture, "heat_map": _heat_map, "short": _short}
    counts, _ = np.histogram(scores.clip(0, 1), _BINS, (0, 1))
    return environment.get_template("page.html").render(
        headline=headline,
        facts=facts,
        counts=counts.tolist(),
        mean=float(scores.mean()),
        quartiles=np.quantile(scores, [0, 0.25, 0.5, 0.75, 1]).tolist(),
        prompts=prompts,
        sections={"The worst pairs": worst, "The best pairs": best},
        colours=COLOURS,
        scale_ends=SCALE_ENDS,
    )


def _short(text: str) -> str:
    return printable(text if len(text) <= _LONGEST_TEXT else f"{text[:_LONGEST_TEXT]}…")


def _picture(panel: Panel) -> str:
    return _data_url(panel.picture(_PICTURE_SIDE), "jpeg", quality=_JPEG_QUALITY)


def _heat_map(panel: Panel) -> str:
    return _data_url(panel.heat_map(_MAP_SIDE), "png")


def _data_url(picture: Image.Image, form: str, **options: int) -> str:
    file = io.BytesIO()
    picture.save(file, form, **options)
    return f"data:image/{form};base64,{base64.b64encode(file.getvalue()).decode()}"
