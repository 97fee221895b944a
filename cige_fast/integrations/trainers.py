"""Reward functions in the form that each RL trainer calls. They are thread-safe, and pickle.

Those that score pictures take:
    bank: a `Bank` or its file; or a `physical.Scorer`, which needs no references.
    reward: what scores against the bank. By default it has the shipped tokenizer, the size and
        the precision that the bank was made with.
    key: the field of a sample's metadata that holds its key in the bank; by default its prompt.
"""

import copy
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from cige_fast.bank import Bank, Key
from cige_fast.base.choices import Backend, TermFrequency
from cige_fast.base.storage import PathLike
from cige_fast.data.images import ImageLike, ImagesLike
from cige_fast.index import Index
from cige_fast.integrations.completions import CompletionReader, Ids
from cige_fast.ops.backend import check_backend
from cige_fast.physical import Scorer
from cige_fast.reward import Reward
from cige_fast.scoring import check_batch_sizes, score_settings, score_tokens

Source = Bank | PathLike | Scorer
Record = Mapping[str, Any]  # a sample's metadata, or a message of a conversation
Prompt = str | list[Record]
DDPOFunction = Callable[[ImagesLike, Sequence[str], Sequence[Record]], tuple[np.ndarray, dict]]


class VerlFunction(Protocol):
    """What verl-omni's visual reward manager calls for each sample."""

    def __call__(
        self,
        data_source: str,
        solution_image: ImageLike,
        ground_truth: Key,
        extra_info: Record | None = None,
        **unused: object,
    ) -> float: ...


def ddpo(bank: Source, reward: Reward | None = None, key: str | None = None) -> DDPOFunction:
    """For ddpo-pytorch: `(images, prompts, metadata) -> (scores, {})`."""
    return _PictureAdapter(bank, reward, key).ddpo


def flow_grpo(
    bank: Source, reward: Reward | None = None, key: str | None = None
) -> Callable[[torch.device | str], DDPOFunction]:
    """For flow_grpo and DiffusionNFT: a factory for their table of rewards."""
    return _PictureAdapter(bank, reward, key).flow_grpo


def rlcm(
    bank: Source, reward: Reward | None = None
) -> Callable[[ImagesLike, Sequence[str]], Tensor]:
    """For RLCM: `(images, prompts) -> tensor`."""
    return _PictureAdapter(bank, reward, key=None).rlcm


def verl(bank: Source, reward: Reward | None = None, key: str | None = None) -> VerlFunction:
    """For verl-omni, not verl. The key is `ground_truth`, or the field `key` of `extra_info`."""
    return _PictureAdapter(bank, reward, key).verl


def trl_tokens(
    bank: Bank | PathLike,
    index: Index | PathLike,
    key: str | None = None,
    *,
    first_id: int = 0,
    end_id: int | Sequence[int] | None = None,
    row_end_id: int | None = None,
    codebook_size: int | None = None,
    patience: int | None = 1024,
    beta: float = 0.25,
    tf: TermFrequency = "log",
    backend: Backend = "auto",
) -> "TokenReward":
    """For TRL's `GRPOTrainer`, on a model that emits image tokens. It needs no encoder.

    A completion that is not a whole grid, as after an early end or with a text token in it, gets
    the lowest reward, 0.

    Args:
        bank: the references, as the model's own tokenizer encodes them, or their file.
        index: an index of that tokenizer, or its file.
        key: the data set's column that holds each sample's key in the bank; by default its prompt.
        first_id: the id of code 0 in the model's vocabulary.
        end_id: the id, or the ids, that may follow a grid.
        row_end_id: the id that follows each row of a grid, and is optional after the last.
        codebook_size: how many codes there are; by default, as many as the index records.
        patience: after so many completions without a single grid, the reward raises an error.
            With None it only warns.
        beta: as in `Reward`.
        tf: as in `Reward`.
        backend: as in `Reward`.
    """
    bank = _opened(bank)
    if not isinstance(index, Index):
        index = Index.load(index)
    if bank.encoding and not bank.encoding.startswith(index.tokenizer_hash or ""):
        raise ValueError(
            "the bank and the index were built with different tokenizers; pass an index of the "
            "bank's tokenizer, which `cige index build` makes"
        )
    reader = CompletionReader(
        grid=(bank.tokens.shape[1], bank.tokens.shape[2]),
        first_id=first_id,
        end_id=end_id,
        row_end_id=row_end_id,
        codebook_size=index.id_limit if codebook_size is None else codebook_size,
        patience=patience,
    )
    if reader.codebook_size > index.id_limit:
        raise ValueError(f"codebook_size is {codebook_size}, but the index has {index.id_limit}")
    return TokenReward(bank, index, reader, key=key, beta=beta, tf=tf, backend=backend)


class TokenReward:
    """A reward function of TRL, as `trl_tokens` makes it."""

    def __init__(
        self,
        bank: Bank,
        index: Index,
        reader: CompletionReader,
        *,
        key: str | None,
        beta: float,
        tf: TermFrequency,
        backend: Backend,
    ) -> None:
        # A wrong setting is an error now, and not after the first round of generation.
        score_settings(index, beta, tf)
        check_backend(backend)
        self.__name__ = "cige"  # what TRL logs the reward as
        self.bank = bank
        self.index = index
        self.reader = reader
        self.key = key
        self.beta = beta
        self.tf = tf
        self.backend = backend

    def __call__(
        self,
        prompts: Sequence[Prompt],
        completion_ids: Sequence[Ids],
        log_metric: Callable[[str, float], None] | None = None,
        **columns: Any,
    ) -> list[float]:
        """Each completion's reward. The share that are grids is logged as "cige/valid"."""
        if self.key is None:
            keys = [_prompt_text(prompt) for prompt in prompts]
        else:
            keys = _field(columns, self.key)
        references = self.bank[keys]
        check_batch_sizes(len(completion_ids), references.samples)
        grids, valid = self.reader.read(completion_ids)
        if log_metric is not None and len(valid):
            log_metric("cige/valid", int(valid.sum()) / len(valid))
        scores = references.average(self._score, grids, torch.as_tensor(references.items))
        return scores.masked_fill(~valid, 0).tolist()

    def _score(self, grids: Tensor, references: Tensor) -> Tensor:
        return score_tokens(grids, references, self.index, self.beta, self.tf, self.backend)


class _PictureAdapter:
    """Each trainer gets one of its methods, as a bound method pickles and a closure does not."""

    def __init__(self, source: Source, reward: Reward | None, key: str | None) -> None:
        self.key = key
        self.follows_trainer = reward is None  # whether the trainer may choose the device
        self.judge: Scorer | _BankJudge
        if isinstance(source, Scorer):
            if reward is not None:
                raise ValueError("reward is for a bank, and a Scorer takes none")
            source.check_informative()
            self.judge = source
        else:
            self.judge = _BankJudge(_opened(source), reward)

    def ddpo(
        self, images: ImagesLike, prompts: Sequence[str], metadata: Sequence[Record]
    ) -> tuple[np.ndarray, dict]:
        return self._score(images, prompts, metadata).numpy(force=True), {}

    def flow_grpo(self, device: torch.device | str) -> DDPOFunction:
        # The trainers pass their device only if they find this argument's name in `__code__`.
        adapter = copy.copy(self)
        if self.follows_trainer and isinstance(self.judge, _BankJudge):
            adapter.judge = _BankJudge(self.judge.bank, reward=None, device=device)
        return adapter.ddpo

    def rlcm(self, images: ImagesLike, prompts: Sequence[str]) -> Tensor:
        return self._score(images, prompts, metadata=[])

    def verl(
        self,
        data_source: str,
        solution_image: ImageLike,
        ground_truth: Key,
        extra_info: Record | None = None,
        **unused: object,
    ) -> float:
        return float(self._score([solution_image], [ground_truth], [extra_info or {}]))

    def _score(
        self, images: ImagesLike, prompts: Sequence[Key], metadata: Sequence[Record]
    ) -> Tensor:
        if isinstance(self.judge, Scorer):
            return self.judge(images)
        if self.key is None:
            return self.judge(images, prompts)
        return self.judge(images, [_field(record, self.key) for record in metadata])


class _BankJudge:
    """A bank, with a reward that is known to fit it."""

    def __init__(
        self, bank: Bank, reward: Reward | None, device: torch.device | str | None = None
    ) -> None:
        if reward is None:
            if bank.encoding is not None and bank.shipped_tokenizer is None:
                raise ValueError(
                    "the bank was made with a tokenizer that is not in this package; pass "
                    "reward=cige_fast.Reward(tokenizer, index) with that tokenizer"
                )
            reward = Reward(
                bank.shipped_tokenizer,
                size=bank.size,
                precision=bank.precision or "fp32",
                device=device,
            )
        elif not isinstance(reward, Reward):
            raise TypeError(f"reward must be a cige_fast.Reward, not {type(reward).__name__}")
        # A mismatch is an error now, and not after the first round of generation.
        reward.parse([], bank[bank.keys[:1]])
        self.bank = bank
        self.reward = reward

    def __call__(self, images: ImagesLike, keys: Sequence[Key]) -> Tensor:
        return self.reward(images, self.bank[keys])


def _opened(bank: Bank | PathLike) -> Bank:
    return bank if isinstance(bank, Bank) else Bank.load(bank)


def _field(record: Record, key: str) -> Any:
    if key not in record:
        raise ValueError(f"key={key!r} is not among the trainer's fields {sorted(record)}")
    return record[key]


def _prompt_text(prompt: Prompt) -> str:
    """The prompt itself or, if it is a conversation, the text of the user's last message."""
    if not isinstance(prompt, list):
        return prompt
    contents = [message["content"] for message in prompt if message["role"] == "user"]
    if not contents:
        raise ValueError("a conversation has no message of the user to be its key; pass key=")
    if isinstance(contents[-1], str):
        return contents[-1]
    return "".join(part.get("text") or "" for part in contents[-1])
