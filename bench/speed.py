"""Times the default reward beside LPIPS and DISTS, and at the sizes that people use.

The peers need `lpips`, `DISTS-pytorch` and torchvision. Their weights are random, which does not
change their time. Usage: python -m bench.speed --help.
"""

import argparse
import contextlib
import functools
import importlib.metadata
import io
import json
import platform
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np
import simplejpeg
import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional as F

import cige_fast as cige
from bench import perceptual_peers, speed_report, workloads
from cige_fast import cli
from cige_fast.base import storage
from cige_fast.data import damage
from cige_fast.ops.backend import cpp
from cige_fast.rl import reward_loss

Call = Callable[[], object]
LEAST_ROUNDS = 3
SECONDS_A_COMPARISON = 2.0
ORDINARY_JPEG = 500, 375  # ImageNet's commonest size
LARGE_JPEG = 4000, 3000


class Comparison(NamedTuple):
    """Our call, and the ways to do what it is held against, of which the fastest counts."""

    table: str  # "peers", where the ratio is theirs over ours, or "sizes", where it is the inverse
    work: str
    against: str
    pairs: int
    ours: Call
    others: Sequence[Call]
    their_pairs: int | None = None  # if a slow peer is timed on fewer than we are


class Bench:
    """The comparisons on one device. Each checks our scores before it is handed out."""

    def __init__(self, folder: str | None, device: torch.device) -> None:
        self.device = device
        self.on_cpu = device.type == "cpu"
        self.count = 16 if self.on_cpu else 32
        self.photos = workloads.photos(folder, 200)
        pairs = workloads.pairs(folder, self.count)
        self.generated, self.reference = (images.to(device) for images in pairs)
        self.reward = cige.Reward(device=device)
        self.lpips = perceptual_peers.lpips_network(random=True, device=device)

    def check(
        self, scores: Tensor, generated: Sequence, reference: Sequence, **options: str
    ) -> None:
        """Holds the first score against the reference back end's."""
        expected = cige.Reward(backend="reference", **options)(generated[:1], reference[:1])
        torch.testing.assert_close(scores[:1].cpu(), expected.cpu(), atol=0.01, rtol=0)

    def in_batches(self, peer: Callable, generated: Tensor, reference: Tensor) -> list[Call]:
        """A peer's call in each batch size worth trying, with its input already channels last."""
        ours = perceptual_peers.channels_last(generated)
        theirs = perceptual_peers.channels_last(reference)
        sizes = {min(size, len(ours)) for size in ((1, 4, 16) if self.on_cpu else (len(ours),))}
        return [functools.partial(_in_batches, peer, ours, theirs, size) for size in sizes]

    def peers(self) -> Iterator[Comparison]:
        """The reward and its gradient beside LPIPS and DISTS."""
        pair = self.generated, self.reference
        lpips = perceptual_peers.lpips_peer(self.lpips)
        self.check(self.reward(*pair), *pair)
        work = f"{self.count} pairs of 256 px"
        at_once = functools.partial(self.reward, *pair)
        yield Comparison("peers", work, "LPIPS", self.count, at_once, self.in_batches(lpips, *pair))

        singly = functools.partial(_in_batches, self.reward, *pair, 1)
        peer_singly = functools.partial(
            _in_batches, lpips, *map(perceptual_peers.channels_last, pair), 1
        )
        singly_work = "one pair at a time"
        yield Comparison("peers", singly_work, "LPIPS", self.count, singly, [peer_singly])

        few = [images[: 2 if self.on_cpu else None] for images in pair]
        network = perceptual_peers.dists_network(random=True, device=self.device)
        dists = self.in_batches(perceptual_peers.dists_peer(network), *few)
        yield Comparison("peers", work, "DISTS", self.count, at_once, dists, len(few[0]))
        one = [perceptual_peers.channels_last(images[:1]) for images in pair]
        dists_singly = functools.partial(perceptual_peers.dists_peer(network), *one)
        yield Comparison("peers", singly_work, "DISTS", self.count, singly, [dists_singly], 1)

        our_step = _with_gradient(functools.partial(reward_loss, self.reward))
        peer_step = _with_gradient(lambda a, b: self.lpips(a, b, normalize=True).mean())
        if not our_step(*pair).any():
            raise AssertionError("reward_loss gave no gradient")
        yield Comparison(
            table="peers",
            work=f"`reward_loss` and its gradient, {self.count} pairs",
            against="LPIPS and its gradient",
            pairs=self.count,
            ours=functools.partial(our_step, *pair),
            others=self.in_batches(peer_step, *pair),
        )

        large = [_at_side(images, 512) for images in pair]
        ours = functools.partial(self.reward, *large)
        if not self.on_cpu:
            peer = self.in_batches(lpips, *large)
            yield Comparison("peers", "32 pairs of 512 px", "LPIPS", self.count, ours, peer)

        mosaics = [_mosaic(images) for images in pair]
        native = cige.Reward(size="native", device=self.device)
        self.check(native(*mosaics), *mosaics, size="native")
        yield Comparison(
            table="peers",
            work='`size="native"`, one pair of 1024 px',
            against="LPIPS at that size",
            pairs=1,
            ours=functools.partial(native, *mosaics),
            others=self.in_batches(lpips, *mosaics),
        )

    def sizes(self) -> Iterator[Comparison]:
        """Tensors that need resizing, beside ones of 256 px."""
        usual = functools.partial(self.reward, self.generated, self.reference)
        for side in 1024, 512, 64:
            floats = [_at_side(images, side) for images in (self.generated, self.reference)]
            forms = {"float": floats, "uint8": [(255 * part).round().byte() for part in floats]}
            for kind, planar in forms.items():
                interleaved = [part.permute(0, 2, 3, 1).contiguous() for part in planar]
                for layout, pair in ("NCHW", planar), ("NHWC", interleaved):
                    self.check(self.reward(*pair), *pair)
                    ours = functools.partial(self.reward, *pair)
                    work = f"{side} px, {kind}, {layout}"
                    yield Comparison("sizes", work, "our time at 256 px", self.count, ours, [usual])

    def files(self, root: Path) -> Iterator[Comparison]:
        """JPEGs as paths, as PIL images and through the command, beside decoding them."""
        for size, count in (ORDINARY_JPEG, 192), (LARGE_JPEG, 8):
            folders = [root / f"{name}-{count}" for name in ("generated", "reference")]
            photos = self.photos[:count]
            ours = _write_jpegs(damage.blur(photos, 1), size, folders[0])
            theirs = _write_jpegs(photos, size, folders[1])
            self.check(self.reward(ours, theirs), ours, theirs)
            small = [torch.from_numpy(photos).to(self.device)] * 2
            files = ours + theirs
            floor = functools.partial(_decode_and_score, _with_pillow, self.reward, files, small)
            command = ["score", *map(str, folders), "--device", str(self.device)]
            calls: dict[str, Call] = {
                "paths": functools.partial(self.reward, ours, theirs),
                "PIL images": functools.partial(_open_and_score, self.reward, ours, theirs),
                "`cige score`": functools.partial(_quietly, command),
            }
            for form, call in calls.items():
                work = f"{count} pairs of {size[0]}×{size[1]} JPEGs, {form}"
                against = "Pillow's decoding, plus our time at 256 px"
                yield Comparison("sizes", work, against, count, call, [floor])
            work = f"{count} pairs of {size[0]}×{size[1]} JPEGs, paths"
            against = "simplejpeg's decoding, plus the same"
            floor = functools.partial(
                _decode_and_score, _with_simplejpeg, self.reward, files, small
            )
            yield Comparison("sizes", work, against, count, calls["paths"], [floor])


def _in_batches(call: Callable, generated: Tensor, reference: Tensor, size: int) -> None:
    for pair in zip(generated.split(size), reference.split(size), strict=True):
        call(*pair)


def _with_gradient(loss: Callable[[Tensor, Tensor], Tensor]) -> Callable[[Tensor, Tensor], Tensor]:
    def gradient(generated: Tensor, reference: Tensor) -> Tensor:
        pixels = generated.detach().requires_grad_()
        return torch.autograd.grad(loss(pixels, reference), pixels)[0]

    return gradient


def _at_side(images: Tensor, side: int) -> Tensor:
    return F.interpolate(images, side, mode="bicubic", antialias=True).clamp(0, 1).contiguous()


def _mosaic(images: Tensor) -> Tensor:
    """Sixteen images of 256 px as one of 1024 px, which has detail at its full resolution."""
    return images[:16].view(4, 4, 3, 256, 256).permute(2, 0, 3, 1, 4).reshape(1, 3, 1024, 1024)


def _write_jpegs(photos: np.ndarray, size: tuple[int, int], folder: Path) -> list[Path]:
    folder.mkdir()
    paths = [folder / f"{number:03}.jpg" for number in range(len(photos))]
    for path, photo in zip(paths, photos, strict=True):
        Image.fromarray(photo).resize(size).save(path, quality=90)
    return paths


def _with_pillow(path: Path) -> None:
    with Image.open(path) as image:
        image.load()  # its pixels are not even copied to an array


def _with_simplejpeg(path: Path) -> None:
    simplejpeg.decode_jpeg(path.read_bytes())


def _decode_and_score(
    decode: Callable[[Path], None], reward: cige.Reward, paths: list[Path], small: list[Tensor]
) -> None:
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        list(pool.map(decode, paths))
    reward(*small)


def _open_and_score(reward: cige.Reward, ours: list[Path], theirs: list[Path]) -> None:
    reward([Image.open(path) for path in ours], [Image.open(path) for path in theirs])


def _quietly(arguments: list[str]) -> None:
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        if cli.main(arguments):
            raise AssertionError(f"cige {' '.join(arguments)} failed")


def median_seconds(calls: Sequence[Call], device: torch.device) -> list[float]:
    """Each call's median time. The calls take turns, so a slow spell falls on all of them."""
    times: list[list[float]] = [[] for _ in calls]
    for call in calls:
        call()
    deadline = time.perf_counter() + SECONDS_A_COMPARISON
    while len(times[0]) < LEAST_ROUNDS or time.perf_counter() < deadline:
        for call, taken in zip(calls, times, strict=True):
            if device.type == "cuda":
                torch.cuda.synchronize(device)
            else:
                time.sleep(0.02)  # lets the last call's threads stop spinning
            start = time.perf_counter()
            call()
            if device.type == "cuda":
                torch.cuda.synchronize(device)
            taken.append(time.perf_counter() - start)
    return [statistics.median(taken) for taken in times]


def startup_seconds() -> dict[str, float]:
    """The time of commands that only parse their arguments, each as a new process."""
    commands = {"cige --help": ["--help"], "a usage error": ["score", "--no-such-option"]}
    calls = [
        functools.partial(
            subprocess.run, [sys.executable, "-m", "cige_fast", *arguments], capture_output=True
        )
        for arguments in commands.values()
    ]
    return dict(zip(commands, median_seconds(calls, torch.device("cpu")), strict=True))


def _hardware(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    name = torch.cpu.get_capabilities().get("cpu_name", platform.machine())
    return f"{name} ({cpp().variant()}), {torch.get_num_threads()} threads"


def main() -> None:
    """Runs the comparisons, stores them and rewrites their tables in the docs."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--photos", metavar="FOLDER", help="default: scikit-image's samples")
    parser.add_argument("--device", type=torch.device, default="cpu", help="default: cpu")
    parser.add_argument("--output", type=Path, help="the JSON file to write; default: only print")
    parser.add_argument(
        "--only", choices=("peers", "sizes", "files"), help="one group of the comparisons"
    )
    args = parser.parse_args()
    torch.backends.cudnn.benchmark = True
    bench = Bench(args.photos, args.device)
    rows = []
    with tempfile.TemporaryDirectory() as root:
        groups = {"peers": bench.peers(), "sizes": bench.sizes(), "files": bench.files(Path(root))}
        for group in [args.only] if args.only else groups:
            for comparison in groups[group]:
                ours, *others = median_seconds([comparison.ours, *comparison.others], args.device)
                row = speed_report.Row(
                    table=comparison.table,
                    work=comparison.work,
                    against=comparison.against,
                    ours=ours / comparison.pairs,
                    theirs=min(others) / (comparison.their_pairs or comparison.pairs),
                )
                print(" | ".join(row.cells()), flush=True)
                rows.append(row._asdict())
    if args.output:
        results = {
            "hardware": _hardware(args.device),
            "versions": {
                name: importlib.metadata.version(name)
                for name in ("torch", "lpips", "DISTS-pytorch", "pillow", "simplejpeg")
            },
            "signature": bench.reward.signature,
            "rows": rows,
            "startup": startup_seconds(),
        }
        with storage.replacing(args.output) as temporary:
            temporary.write_text(json.dumps(results, indent=1, ensure_ascii=False) + "\n")
        speed_report.main()


if __name__ == "__main__":
    main()
