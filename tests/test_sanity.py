"""`cige study sanity`, and the bounds that the default score keeps on the sample photos."""

import numpy as np
import pytest
from PIL import Image

from cige_fast.data import damage
from cige_fast.studies import sanity


@pytest.fixture(scope="module")
def folder(photos, tmp_path_factory):
    folder = tmp_path_factory.mktemp("photos")
    for number, photo in enumerate(photos):
        Image.fromarray(photo).save(folder / f"{number}.bmp")
    return folder


@pytest.fixture(scope="module")
def checks(folder, reward):
    return sanity.measure(sorted(folder.iterdir()), reward)["checks"]


@pytest.mark.parametrize(
    ("check", "low", "high"),
    [
        ("unrelated", 0, 0.15),
        ("unrelated_bars", 0, 0.25),
        ("unrelated_backdrop", 0, 0.25),
        ("blank", 0, 0.2),
        ("blur_highest", 0, 0.9),
        ("backdrop", 0.9, 1),
        ("brighter", 0.85, 1),
        ("shift", 0.8, 1),
        ("jpeg", 0.95, 1),
    ],
)
def test_the_default_score_keeps_its_bounds(checks, check, low, high):
    assert low <= checks[check]["value"] <= high
    assert checks[check]["met"]


def test_the_figures_are_the_rewards_own(checks, photos, reward):
    def mean(generated, reference=photos):
        return reward(generated, reference).mean().item()

    shifts = checks["shift"]["cases"]
    assert len(shifts) == 24
    assert shifts["5 px down"] == pytest.approx(mean(damage.shift(photos, 0, 5)))
    assert checks["shift"]["value"] == min(shifts.values())

    placed = [damage.on_backdrop(photos, 255, cut_out=cut_out) for cut_out in (False, True)]
    blank = np.full_like(photos, 255)
    assert checks["blank"]["value"] == pytest.approx(max(mean(blank, one) for one in placed))

    blurred = np.stack([reward(damage.blur(photos, sigma), photos) for sigma in (0, 1, 2, 4)])
    assert checks["blur_highest"]["value"] == pytest.approx(blurred[-1].max())
    assert checks["blur_falls"]["value"] == (blurred[1:] < blurred[:-1]).mean()
    lead = mean(damage.jpeg(photos, 20)) - mean(damage.pixelate(photos, 4))
    assert checks["jpeg_lead"]["value"] == pytest.approx(lead, abs=1e-6)


def test_the_papers_cige_fails_on_plain_backdrops(folder, command):
    paper = "--tokenizer", "vqvae", "--tf", "count"
    lines = command("study", "sanity", folder, *paper, "--format", "markdown").splitlines()
    rows = [line.strip("| ").split(" | ") for line in lines if line.startswith("|")]
    met = {row[0]: row[3] for row in rows}
    assert met["unrelated photos"] == "yes"
    assert met["unrelated, both on white"] == "no"
    assert met["the same object, its backdrop 240 against 255"] == "no"
