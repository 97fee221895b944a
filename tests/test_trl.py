"""`trl_tokens` on completions of every kind, and in TRL's real trainer."""

import os
import warnings
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import cige_fast as cige
from cige_fast.integrations import trainers

CODES = 6
FIRST_ID = 100
END = 2
ROW_END = 3
TEXT = 7
GRIDS = torch.randint(CODES, (40, 3, 4), generator=torch.Generator().manual_seed(0))
BANK = cige.Bank(["a cat", "a dog", "a dog"], GRIDS[:3])
UNBOUND = cige.Index.build([GRIDS])
INDEX = cige.Index(UNBOUND.table.keys, UNBOUND.table.counts, 2, len(GRIDS), codebook_size=CODES)
CAT = (GRIDS[0].flatten() + FIRST_ID).tolist()


def adapter(index=INDEX, **options):
    """The rewards of completions of the prompt "a cat"."""
    reward = trainers.trl_tokens(BANK, index, **{"first_id": FIRST_ID, "end_id": END, **options})
    return lambda *completions: reward(["a cat"] * len(completions), completions)


def test_scores_are_those_of_the_grids():
    grids = GRIDS[:3].clone()
    grids[:, 0] = 0
    completions = [[*ids, END] for ids in (grids.flatten(1) + FIRST_ID).tolist()]
    expected = cige.score_tokens(grids, GRIDS[1:3].expand(3, -1, -1, -1), INDEX, tf="log").tolist()
    chat = [
        {"role": "system", "content": "Draw."},
        {"role": "user", "content": [{"type": "text", "text": "a dog"}]},
    ]
    reward = trainers.trl_tokens(BANK, INDEX, first_id=FIRST_ID, end_id=END)
    for prompt in "a dog", chat:
        scores = reward(prompts=[prompt] * 3, completions=[""] * 3, completion_ids=completions)
        assert scores == pytest.approx(expected)
    by_column = trainers.trl_tokens(BANK, INDEX, "name", first_id=FIRST_ID, end_id=END)
    assert by_column(prompts=[""] * 3, completion_ids=completions, name=["a dog"] * 3) == scores
    assert reward(prompts=[], completion_ids=[]) == []
    with pytest.raises(ValueError, match="no key 'a cow'"):
        reward(prompts=["a cow"], completion_ids=[[END]])


def test_what_is_not_a_grid_gets_the_lowest_reward():
    broken = [
        [],
        [END],
        [*CAT[:-1], END],
        [*CAT[:5], TEXT, *CAT[6:]],
        [*CAT[:5], FIRST_ID + CODES, *CAT[6:]],
        [*CAT[:5], TEXT, *CAT[5:]],
        [*CAT, FIRST_ID],
        [*CAT, TEXT, END],
    ]
    reward = adapter()
    assert reward(CAT, [*CAT, END], *broken) == [1, 1] + [0] * len(broken)
    with warnings.catch_warnings(action="error"):
        assert reward(*broken * 200) == [0] * 1600


def test_an_index_that_does_not_record_the_number_of_codes():
    late_end = FIRST_ID + 50
    reward = adapter(UNBOUND, end_id=late_end)
    assert reward([*CAT, late_end], [*CAT[:-1], late_end]) == [1, 0]
    assert adapter(UNBOUND, codebook_size=CODES)(CAT, [*CAT[:-1], late_end]) == [1, 0]


@given(place=st.integers(0, 13), stray=st.sampled_from([END, ROW_END, TEXT, FIRST_ID + CODES]))
@settings(max_examples=60)
def test_row_separators(place, stray):
    rows = [*CAT[:4], ROW_END, *CAT[4:8], ROW_END, *CAT[8:]]
    reward = adapter(row_end_id=ROW_END, end_id=[END, 9])
    assert reward(rows, [*rows, ROW_END], [*rows, ROW_END, 9, END], CAT) == [1, 1, 1, 0]
    changed = [*rows[:place], stray, *rows[place + 1 :]]
    shortened = [*rows[:place], *rows[place + 1 :], END]
    assert reward(changed, shortened) == [float(changed == rows), 0]


def test_settings_that_fit_no_completion_are_errors_at_once():
    for first_id in 0, 1000:
        with pytest.raises(ValueError, match=f"out of range under first_id={first_id}"):
            adapter(first_id=first_id)(CAT, [*CAT, END])
    with pytest.raises(ValueError, match="pass end_id=2"):
        adapter(end_id=None)([*CAT, END])


def test_a_run_without_any_grid_warns_and_then_stops():
    reward = adapter(first_id=FIRST_ID + 2, patience=6)
    with pytest.warns(UserWarning, match="not a code under first_id=102"):
        assert reward(CAT, [END]) == [0, 0]
    assert reward(CAT, [END]) == [0, 0]
    with pytest.raises(ValueError, match="none of the 6 completions"):
        reward(CAT, [END])
    with pytest.warns(UserWarning, match="has 1 ids"):
        assert not any(adapter(patience=None)(*[[END]] * 2000))


def test_the_real_trainer_runs_on_past_broken_completions():
    pytest.importorskip("trl")
    from accelerate.state import AcceleratorState

    from examples import grpo_tokens

    try:
        with mock.patch.dict(os.environ):  # the trainer sets accelerate's variables
            log = grpo_tokens.train(supervised_steps=60, grpo_steps=2, seed=0)
    finally:
        AcceleratorState._reset_state(reset_partial_state=True)
    assert len(log) == 2
    for step in log:
        assert 0 < step["rewards/cige/mean"] <= step["cige/valid"] < 1
        assert step["grad_norm"] > 0
