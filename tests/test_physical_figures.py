"""The figures of a physical scorer, and the cross-validation that they come from."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cige_fast.physical import linear, splits
from cige_fast.physical.assessment import assess, auc_interval, doubt
from cige_fast.physical.labels import Example

pytest.importorskip("sklearn")


def test_the_figures():
    found = assess([1, 1, 1, 0, 0], [90.0, 60, 40, 55, 10])
    assert (found["accuracy"], found["auc"]) == pytest.approx((0.6, 5 / 6))
    expected = {"precision": 0.5, "recall": 0.5, "f1": 0.5, "count": 2}
    assert found["classes"]["implausible"] == expected
    baseline = found["majority_baseline"]
    assert (baseline["accuracy"], baseline["auc"]) == (0.6, 0.5)
    assert baseline["classes"]["plausible"]["recall"] == 1


def test_without_groups_the_accuracy_has_wilsons_interval():
    stats = pytest.importorskip("scipy.stats")
    labels = np.arange(1000) % 2
    scores = 100 * np.where(np.arange(1000) < 900, labels, 1 - labels)
    expected = stats.binomtest(900, 1000).proportion_ci(method="wilson")
    assert assess(labels, scores)["accuracy_interval"] == pytest.approx(expected, abs=3e-4)


def test_a_perfect_score_on_little_evidence_may_be_chance():
    assert doubt(assess([0, 0, 1, 1], [1, 2, 98, 99]))
    labels = np.repeat([0, 0, 1, 1], 12)
    assert not doubt(assess(labels, 100 * labels))
    assert doubt(assess(labels, 100 * labels, groups=np.arange(48) // 12))
    assert assess(labels, 100 * labels, groups=np.zeros(48))["auc_interval"] == [0, 1]
    assert doubt(assess(labels, 100 - 100 * labels))  # surely wrong is no better


def test_the_interval_allows_for_groups_that_share_their_labels_and_scores():
    """The scores know nothing here. Taken as independent, the images often suggest otherwise."""
    rng = np.random.default_rng(0)
    groups = np.arange(240) // 12
    misses = {"grouped": 0, "independent": 0}
    for _ in range(300):
        labels = rng.random(240) < rng.beta(0.7, 0.7, 20)[groups]
        scores = 50 + 10 * rng.normal(size=20)[groups] + 3 * rng.normal(size=240)
        for name, clusters in ("grouped", groups), ("independent", np.arange(240)):
            low, high = auc_interval(labels, scores, clusters)
            misses[name] += not low <= 0.5 <= high
    assert 5 <= misses["grouped"] <= 26 and misses["independent"] >= 75  # 15 would be exact


def cross_validated(signal):
    """With 20 groups of 6, each with a look and a share of plausible images of its own."""
    rng = np.random.default_rng(0)
    groups = np.arange(120) // 6
    labels = (rng.random(120) < rng.beta(0.4, 0.8, 20)[groups]).astype(int)
    features = rng.normal(size=(20, 60))[groups] + 0.5 * rng.normal(size=(120, 60))
    features[:, :10] += signal * labels[:, None]
    features = (features - features.mean(0)) / features.std(0)
    examples = [Example(None, labels[i], str(groups[i]), {}, i) for i in range(120)]
    found = linear.cross_validate(features[None], labels, splits.folds(examples, 0))
    return found, assess(labels, found.scores, groups), linear.fit(features[None], labels, 1e-3)


def test_cross_validation_tells_a_signal_from_remembered_groups():
    nothing, figures, _ = cross_validated(signal=0)
    assert doubt(figures) and nothing.penalty >= 1
    assert nothing.scores.mean() < 50  # as most of the images are implausible
    something, figures, layer = cross_validated(signal=3)
    assert not doubt(figures) and figures["auc"] > 0.95 and something.penalty < nothing.penalty
    assert (layer.weight[1, :10] > 0).all()


def test_a_folds_own_labels_do_not_touch_its_scores():
    rng = np.random.default_rng(0)
    labels = np.arange(40) % 2
    features = rng.normal(size=(2, 40, 5)) + labels[:, None]
    folds = np.split(np.arange(40), 4)
    before = linear.cross_validate(features, labels, folds).scores
    labels[folds[0]] ^= 1
    after = linear.cross_validate(features, labels, folds).scores
    assert np.array_equal(before[:10], after[:10]) and not np.allclose(before[10:], after[10:])


@settings(max_examples=10)
@given(st.lists(st.integers(1, 9), min_size=3, max_size=30), st.integers(0, 99))
def test_a_group_and_copies_of_a_file_stay_on_one_side(sizes, seed):
    examples = [
        Example(None, number % 2, str(group), {}, 100 * group + number)
        for group, size in enumerate(sizes)
        for number in range(2 * size)
    ]
    examples.append(Example(None, 0, None, {}, 0))
    folds = splits.folds(examples, seed)
    assert len(folds) == min(5, len(sizes))
    for parts in list(splits.split(examples, seed).values()), folds:
        assert sorted(np.concatenate(parts)) == list(range(len(examples)))
        assert sum(len({examples[i].digest // 100 for i in part}) for part in parts) == len(sizes)
        assert all({examples[i].label for i in part} == {0, 1} for part in parts)
