"""The test that a reward runs when it first uses a GPU: a built-in pair, there and on the CPU."""

import weakref

import torch
from torch import Tensor

from cige_fast.base.choices import Backend
from cige_fast.data.images import Pixels
from cige_fast.index import Index
from cige_fast.ops.backend import BackendError, can_wait_on, choose
from cige_fast.ops.score import ScoreSettings, score
from cige_fast.tokenizers.protocol import Quantizer, Tokenizer

CPU = torch.device("cpu")
SIDE = 160  # of the built-in images, which are resized to SIZE
SIZE = 128, 128
# Resizing rounds differently on each device, which changes a token here and there.
LEAST_EQUAL_TOKENS = 0.9
SCORE_TOLERANCE = 1e-4

# For each tokenizer, the devices and settings under which it has passed.
_passed: "weakref.WeakKeyDictionary[Tokenizer, set[tuple[object, ...]]]" = (
    weakref.WeakKeyDictionary()
)


def built_in_pair() -> Tensor:
    """float32 [2, 3, SIDE, SIDE]: coloured ripples, and the same with a flat corner."""
    places = torch.linspace(0, 1, SIDE, dtype=torch.float32, device=CPU)
    x = places.view(1, 1, -1)
    y = places.view(1, -1, 1)
    colour = torch.arange(1, 4, dtype=torch.float32, device=CPU).view(-1, 1, 1)
    ripples = 0.5 + 0.25 * (60 * x * y + colour * 5 * x).sin() + 0.25 * (colour * 9 * y * y).cos()
    pair = torch.stack([ripples, ripples])
    pair[1, :, : SIDE // 2, : SIDE // 2] = 0.5
    return pair


def check_first_use(
    tokenizer: Tokenizer,
    index: Index,
    settings: ScoreSettings,
    device: torch.device,
    backend: Backend,
) -> None:
    """Raises a `BackendError` if the device disagrees with the CPU. Once it agrees, does nothing.

    The test is put off while the host may not wait for the device.
    """
    if torch.compiler.is_compiling():
        return
    key = device, backend, settings
    passed = _passed.setdefault(tokenizer, set())
    if key in passed or not can_wait_on(device):
        return
    if choose(backend, device) == "triton":
        tokens = _agreed_tokens(tokenizer, settings.id_limit, device, backend)
        pair = tokens[:1], tokens[None, 1:]
        expected = score(*pair, index.table, settings, "auto")
        found = score(pair[0].to(device), pair[1].to(device), index.table, settings, backend)
        if not abs(float(found) - float(expected)) <= SCORE_TOLERANCE:
            raise _error(device, f"scores {float(found):.5f} there and {float(expected):.5f}")
    passed.add(key)


def _agreed_tokens(
    tokenizer: Tokenizer, id_limit: int, device: torch.device, backend: Backend
) -> Tensor:
    """Two grids from the CPU, once the device has made them too, as far as our kernels do."""
    pair = built_in_pair()
    if tokenizer.runs_on_our_ops:
        expected = tokenizer.encode(Pixels(pair).resized(SIZE, "auto"), "fp32", "auto")
        found = tokenizer.encode(Pixels(pair.to(device)).resized(SIZE, backend), "fp32", backend)
    else:
        # Someone else's encoder may take seconds on a CPU, and none of our kernels is in it.
        expected = (16 * pair[:, 0, ::10, ::10]).long() % id_limit
        if not isinstance(tokenizer, Quantizer):
            return expected
        codebook = tokenizer.codebook
        latents = codebook.codes[expected % codebook.distinct].float()
        expected = codebook.lookup(latents)
        found = codebook.lookup(latents.to(device), backend, check=False)
    share = float((found.cpu() == expected).float().mean())
    if share < LEAST_EQUAL_TOKENS:
        raise _error(device, f"gets only {share:.0%} of the tokens there that it gets")
    return expected


def _error(device: torch.device, disagreement: str) -> BackendError:
    name = f" ({torch.cuda.get_device_name(device)})" if device.type == "cuda" else ""
    return BackendError(
        f"the Triton kernels give wrong results on {device}{name}: a built-in pair {disagreement} "
        'on the CPU. Pass backend="cpp" or device="cpu" (--backend cpp to a command), and please '
        "report this with the output of `cige check`"
    )
