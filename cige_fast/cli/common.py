"""Options and batching that the commands share."""

import argparse
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar, get_args

import torch
from torch import Tensor
from tqdm import tqdm

from cige_fast.ops.backend import Backend
from cige_fast.ops.conv import Precision

T = TypeVar("T")
Commands = Any  # what `add_subparsers` returns has no public name
BATCH = 16


def _device(name: str) -> torch.device:
    try:
        return torch.empty(0, device=name).device
    except (AssertionError, RuntimeError) as error:
        raise argparse.ArgumentTypeError(f"cannot use {name!r}: {error}") from error


def add_device(parser: argparse.ArgumentParser) -> None:
    default = "cuda" if torch.cuda.is_available() else "cpu"
    parser.add_argument("--device", type=_device, default=default, help=f"default: {default}")


def add_tokenizer_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--tokenizer", metavar="FOLDER", help="default: the bundled one")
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


def in_batches(
    work: Callable[[Sequence[T]], Tensor], items: Sequence[T], unit: str
) -> Iterator[Tensor]:
    """`work` on each batch, in order. Threads let one batch decode while another is scored."""
    batches = (items[start : start + BATCH] for start in range(0, len(items), BATCH))
    with (
        ThreadPoolExecutor(torch.get_num_threads()) as pool,
        tqdm(total=len(items), unit=unit, disable=None) as progress,
    ):
        try:
            for result in pool.map(work, batches):
                progress.update(len(result))
                yield result
        finally:
            pool.shutdown(cancel_futures=True)
