import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from cige_fast.report.statistics import UNBOUNDED, Estimate, bootstrap, p_value_text


@pytest.mark.parametrize("count", [3, 10, 100])
def test_intervals_cover_and_p_values_are_calibrated(count):
    rng = np.random.default_rng(0)
    results = [bootstrap(rng.normal(0, 0.1, count), (-1, 1), 400, seed) for seed in range(400)]
    covered = np.mean([result.interval[0] <= 0 <= result.interval[1] for result in results])
    assert covered >= 0.92 and (count < 100 or covered < 0.98)
    assert np.mean([result.p_value < 0.05 for result in results]) < 0.08


def agrees(estimate):
    low, high = estimate.interval
    return (not low <= 0 <= high) == (float(p_value_text(estimate.p_value)) < 0.05)


def test_the_interval_and_the_p_value_agree_at_the_edge():
    skewed = np.random.default_rng(0).exponential(0.05, 20)
    edge = bootstrap(skewed, (-1, 1)).interval[0]
    results = [bootstrap(skewed - edge + step, (-1, 1)) for step in np.linspace(-1e-3, 1e-3, 60)]
    assert all(map(agrees, results))
    assert results[0].p_value > 0.05 > results[-1].p_value


@given(st.lists(st.sampled_from([-0.5, 0, 0.01, 0.3, 0.9]), min_size=1, max_size=6), st.data())
def test_they_agree_on_values_that_hardly_vary(values, data):
    copies = data.draw(st.integers(2, 30))
    assert agrees(bootstrap(np.tile(values, copies), (-1, 1), data.draw(st.integers(1, 300))))


def test_groups_are_resampled_whole():
    rng = np.random.default_rng(0)
    prompts = np.repeat(np.arange(25), rng.integers(1, 16, 25))
    covered = {"by prompt": 0, "by sample": 0}
    for seed in range(200):
        values = rng.normal(0, 0.1, 25)[prompts] + rng.normal(0, 0.02, len(prompts))
        for name, groups in ("by prompt", prompts.tolist()), ("by sample", None):
            low, high = bootstrap(values, (-1, 1), 200, seed, groups).interval
            covered[name] += low <= 0 <= high
    assert covered["by prompt"] >= 180 and covered["by sample"] < 140


def test_a_clear_difference_and_values_that_do_not_vary():
    assert bootstrap(np.random.default_rng(0).normal(0.1, 0.1, 50), (-1, 1), 1000).p_value < 0.002
    assert bootstrap(np.zeros(9), (-1, 1), 10).p_value == 1
    assert bootstrap(np.ones(100), (0, 1)).interval == pytest.approx((0.97, 1), abs=1e-3)


def test_what_has_no_interval():
    assert bootstrap(np.array([0.5]), (0, 1)) == Estimate(0.5, None, None)
    assert bootstrap(np.array([0.25, 0.75]), (0, 1), groups="aa") == Estimate(0.5, None, None)
    assert bootstrap(np.array([30, math.inf]), UNBOUNDED) == Estimate(math.inf, None, None)
    assert bootstrap(np.array([30, 31]), UNBOUNDED).interval is None
