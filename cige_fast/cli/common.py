"""Options and batching that the commands share."""

import argparse
import collections
import functools
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar, get_args

import torch
from torch import Tensor
from tqdm import tqdm

from cige_fast.cli import ranks
from cige_fast.ops.backend import Backend
from cige_fast.ops.conv import Precision
from cige_fast.ops.score import FORMS
from cige_fast.reward import Reward
from cige_fast.sources import Item
from cige_fast.tokenizers import Tokenizer

T = TypeVar("T")
Commands = Any  # what `add_subparsers` returns has no public name
BATCH = 16


def add_actions(commands: Commands, name: str, summary: str) -> Commands:
    return commands.add_parser(name, help=summary).add_subparsers(required=True, metavar="ACTION")


def _device(name: str) -> torch.device:
    try:
        return torch.empty(0, device=name).device
    except (AssertionError, RuntimeError) as error:
        raise argparse.ArgumentTypeError(f"cannot use {name!r}: {error}") from error


def add_device(parser: argparse.ArgumentParser) -> None:
    gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
    default = f"cuda:{int(os.environ.get('LOCAL_RANK', 0)) % gpus}" if gpus else "cpu"
    parser.add_argument("--device", type=_device, default=default, help=f"default: {default}")


def add_tokenizer_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--tokenizer", metavar="NAME", help="a folder or hub name; default: the bundled one"
    )
    parser.add_argument(
        "--size", type=int, help="resize images to this side; default: the tokenizer's"
    )
    parser.add_argument(
        "--precision",
        choices=get_args(Precision),
        default="fp32",
        help="of the encoder; default: fp32",
    )
    parser.add_argument("--backend", choices=get_args(Backend), default="auto")
    add_device(parser)


def add_reward_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--index", metavar="FILE", help="default: the tokenizer's own")
    parser.add_argument("--beta", type=float, default=0.25, help="default: 0.25")
    parser.add_argument("--tf", choices=FORMS, default="count", help="default: count")
    add_tokenizer_options(parser)


def make_reward(args: argparse.Namespace) -> Reward:
    return Reward(
        args.tokenizer, args.index, args.beta, args.tf,
        backend=args.backend, size=args.size, precision=args.precision, device=args.device,
    )  # fmt: skip


def in_batches(
    work: Callable[[Sequence[T]], Tensor], items: Sequence[T], unit: str
) -> Iterator[Tensor]:
    """`work` on each batch, in order. Threads let one batch decode while another is scored."""
    workers = max(2, torch.get_num_threads())
    running: collections.deque[Future[Tensor]] = collections.deque()
    with (
        ThreadPoolExecutor(workers) as pool,
        tqdm(total=len(items), unit=unit, disable=ranks.rank() > 0 or None) as progress,
    ):
        for start in range(0, len(items), BATCH):
            running.append(pool.submit(work, items[start : start + BATCH]))
            while running and (len(running) > 2 * workers or start + BATCH >= len(items)):
                result = running.popleft().result()
                progress.update(len(result))
                yield result


def tokenized(
    tokenizer: Tokenizer, images: Sequence[Item], args: argparse.Namespace
) -> Iterator[Tensor]:
    options = {name: getattr(args, name) for name in ("size", "precision", "backend", "device")}
    return in_batches(functools.partial(tokenizer, **options), images, "image")


def score_pairs(reward: Reward, pairs: Sequence[tuple[Item, Sequence[Item]]]) -> list[float]:
    """Every pair's score on rank 0, and none on the other ranks."""
    batches = in_batches(
        lambda batch: reward(*zip(*batch, strict=True)), ranks.share(pairs), "pair"
    )
    return ranks.gather([score for batch in batches for score in batch.tolist()])
