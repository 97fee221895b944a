import numpy as np
import pytest

from cige_fast.report.statistics import bootstrap


@pytest.mark.parametrize("count", [3, 10, 100])
def test_intervals_cover_and_p_values_are_calibrated(count):
    rng = np.random.default_rng(0)
    results = [bootstrap(rng.normal(0, 0.1, count), (-1, 1), 400, seed) for seed in range(400)]
    covered = np.mean([low <= 0 <= high for _, (low, high), _ in results])
    assert covered >= 0.92 and (count < 100 or covered < 0.98)
    assert np.mean([result.p_value < 0.05 for result in results]) < 0.08


def test_a_clear_difference_and_values_that_do_not_vary():
    assert bootstrap(np.random.default_rng(0).normal(0.1, 0.1, 50), (-1, 1), 1000).p_value < 0.002
    assert bootstrap(np.zeros(9), (-1, 1), 10).p_value == 1
    low, high = bootstrap(np.array([0.5]), (0, 1), 10).interval
    assert low < 0.1 and high > 0.9
