"""Plain, thread-safe reward functions in the form that each RL trainer calls.

Each takes a `Bank` or its file, and optionally the `Reward` to score with. A sample's references
are those under its prompt or, with `key`, under that field of its metadata. Those that score
pictures take a `physical.Scorer` in place of the bank too, which needs no references.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cige_fast.bank import Bank
from cige_fast.base.storage import PathLike
from cige_fast.data.images import ImagesLike
from cige_fast.index import Index
from cige_fast.physical import Scorer
from cige_fast.reward import Reward
from cige_fast.scoring import score_tokens

Source = Bank | PathLike | Scorer


def _opened(bank: Bank | PathLike) -> Bank:
    return bank if isinstance(bank, Bank) else Bank.load(bank)


def _scoring(source: Source, reward: Reward | None) -> Callable[[Any, Callable[[], Any]], Tensor]:
    """Scores images, and asks for their keys if it needs them."""
    if isinstance(source, Scorer):
        if reward is not None:
            raise ValueError("reward is for a bank, and a Scorer takes none")
        return lambda images, _: source(images)
    references, score = _opened(source), reward or Reward()
    return lambda images, keys: score(images, references[keys()])


def _field(record: Mapping[str, Any], key: str) -> Any:
    if key not in record:
        raise ValueError(f"key={key!r} is not among the trainer's fields {sorted(record)}")
    return record[key]


def ddpo(
    bank: Source, reward: Reward | None = None, key: str | None = None
) -> Callable[..., tuple[np.ndarray, dict]]:
    """For ddpo-pytorch: `(images, prompts, metadata) -> (scores, {})`."""
    score = _scoring(bank, reward)

    def cige(
        images: Any, prompts: Sequence[str], metadata: Sequence[Mapping[str, Any]]
    ) -> tuple[np.ndarray, dict]:
        scores = score(
            images, lambda: prompts if key is None else [_field(one, key) for one in metadata]
        )
        return scores.numpy(force=True), {}

    return cige


def flow_grpo(
    bank: Source, reward: Reward | None = None, key: str | None = None
) -> Callable[..., Any]:
    """For flow_grpo and DiffusionNFT: a factory for their table of rewards."""

    def factory(
        device: torch.device | str,
    ) -> Callable[..., Any]:  # they look for this argument's name
        return ddpo(
            bank, reward if isinstance(bank, Scorer) else reward or Reward(device=device), key
        )

    return factory


def rlcm(
    bank: Source, reward: Reward | None = None
) -> Callable[[ImagesLike, Sequence[str]], Tensor]:
    """For RLCM: `(images, prompts) -> tensor`."""
    score = _scoring(bank, reward)

    def cige(images: ImagesLike, prompts: Sequence[str]) -> Tensor:
        return score(images, lambda: prompts)

    return cige


def verl(
    bank: Source, reward: Reward | None = None, key: str | None = None
) -> Callable[..., float]:
    """For verl's visual reward manager. The key is `ground_truth`, or `key` of `extra_info`."""
    score = _scoring(bank, reward)

    def compute_score(
        data_source: Any,
        solution_image: Any,
        ground_truth: Any,
        extra_info: Mapping[str, Any] | None = None,
        **_: Any,
    ) -> float:
        def keys() -> list[Any]:
            return [ground_truth if key is None else _field(extra_info or {}, key)]

        return float(score([solution_image], keys))

    return compute_score


def _prompt_text(prompt: Any) -> Any:
    """Of a conversation, the text of the user's last message."""
    if not isinstance(prompt, list):
        return prompt
    content = [message["content"] for message in prompt if message["role"] == "user"][-1]
    return (
        content if isinstance(content, str) else "".join(part.get("text") or "" for part in content)
    )


def trl(
    bank: Source, reward: Reward | None = None, key: str | None = None
) -> Callable[..., list[float]]:
    """For TRL-style GRPO on pictures: `(prompts=, images=, **columns) -> list`."""
    score = _scoring(bank, reward)

    def cige(prompts: Sequence[Any], images: Any = None, **columns: Any) -> list[float]:
        if images is None:
            raise ValueError(
                "the trainer passed no images; to score completion_ids, use trl_tokens"
            )
        return score(images, lambda: _trl_keys(prompts, columns, key)).tolist()

    return cige


def trl_tokens(
    bank: Bank | PathLike,
    index: Index | PathLike,
    key: str | None = None,
    *,
    first_id: int = 0,
    end_id: int | None = None,
    **settings: Any,
) -> Callable[..., list[float]]:
    """For a model that emits image tokens: `(prompts=, completion_ids=, **columns) -> list`.

    It needs no encoder. Code 0 is `first_id` in the model's vocabulary, and a closing `end_id` is
    dropped. `settings` are `score_tokens`'s.
    """
    references = _opened(bank)
    corpus = index if isinstance(index, Index) else Index.load(index)
    if (
        corpus.tokenizer_hash
        and references.encoding
        and not references.encoding.startswith(corpus.tokenizer_hash)
    ):
        raise ValueError("the bank and the index were built with different tokenizers")
    height, width = references.tokens.shape[1:]
    score = functools.partial(score_tokens, index=corpus, **settings)

    def grid(completion: Any) -> np.ndarray:
        ids = (
            completion.numpy(force=True)
            if isinstance(completion, Tensor)
            else np.asarray(completion)
        )
        ids = ids[:-1] if len(ids) and ids[-1] == end_id else ids
        if ids.shape != (height * width,):
            raise ValueError(
                f"a completion has {ids.size} ids, and the bank's grids {height}x{width}; "
                "does it close with an end_id?"
            )
        return ids.reshape(height, width) - first_id

    def cige(prompts: Sequence[Any], completion_ids: Sequence[Any], **columns: Any) -> list[float]:
        chosen = references[_trl_keys(prompts, columns, key)]
        assert isinstance(chosen.items, Tensor)
        grids = np.array([grid(ids) for ids in completion_ids], np.int64).reshape(-1, height, width)
        return chosen.average(score, torch.from_numpy(grids), chosen.items).tolist()

    return cige


def _trl_keys(prompts: Sequence[Any], columns: Mapping[str, Any], key: str | None) -> Any:
    return [_prompt_text(prompt) for prompt in prompts] if key is None else _field(columns, key)
