"""A loss whose gradient estimates that of the expected CIGE."""

from typing import NamedTuple, get_args

import torch
from torch import Tensor

from cige_fast.base.checks import FLOATS
from cige_fast.base.scalars import as_integer, as_number, check_choice
from cige_fast.data.images import Images, Size, channels_first
from cige_fast.ops.credit import credit
from cige_fast.ops.nearest import MAX_K
from cige_fast.ops.patches import traced_unit
from cige_fast.ops.resize import traced_resize
from cige_fast.ops.score import PairOp, score
from cige_fast.references import References, ReferencesLike, by_tile
from cige_fast.reward import Reward
from cige_fast.rl.pattern import ignoring_pattern
from cige_fast.rl.policy import TokenPolicy
from cige_fast.rl.recipes import MAX_SAMPLES, SAMPLES, TEMPERATURE, Baseline, Estimator
from cige_fast.scoring import check_batch_sizes, has_nan, score_settings
from cige_fast.tokenizers.protocol import Quantizer
from cige_fast.tokenizers.tiles import Tiling


class _Sampling(NamedTuple):
    """The arguments of `reward_loss` that say how its gradient is estimated."""

    estimator: Estimator
    baseline: Baseline
    samples: int
    candidates: int
    temperature: float
    noise: float
    generator: torch.Generator | None


class _Estimate(NamedTuple):
    """Each image's score, and a scalar whose gradient estimates that of the scores' sum."""

    scores: Tensor
    surrogate: Tensor


def advantages(rewards: Tensor, baseline: Baseline) -> Tensor:
    """[samples, B, ...] rewards, each less the mean of the others that its baseline takes."""
    group = rewards.flatten(0, 1) if baseline == "batch" else rewards
    group = group - group[0]  # so equal rewards give 0 however their mean would round
    return ((group - group.mean(0)) * (len(group) / (len(group) - 1))).view_as(rewards)


def reward_loss(
    reward: Reward,
    generated: Tensor,
    reference: ReferencesLike,
    *,
    estimator: Estimator = "credit",
    baseline: Baseline = "leave-one-out",
    samples: int = SAMPLES,
    candidates: int = 16,
    temperature: float = TEMPERATURE,
    noise: float = 0.02,
    generator: torch.Generator | None = None,
) -> Tensor:
    """A scalar to minimise. Its value is minus the mean CIGE, and it backpropagates to `generated`.

    Args:
        reward: gives the tokenizer, the settings and the range of the pixels.
        generated: floating-point images, NCHW or NHWC.
        reference: whatever `reward` takes as one.
        estimator: "tokens" draws each token from its nearest codes, and rewards the image.
            "credit" rewards each token by its own blocks instead, for far less variance, and
            drops the part of the gradient that would paint a grid.
            "pixels" adds Gaussian noise, and serves any tokenizer.
        baseline: the mean reward of the image's other samples, or of the rest of the batch.
        samples: how many are drawn for each image.
        candidates: how many codes a token is drawn from.
        temperature: of that draw, in units of the squared spacing of the codes.
        noise: the deviation of the pixel noise, as a share of the range.
        generator: the source of randomness; PyTorch's own by default.
    """
    if not isinstance(reward, Reward):
        raise TypeError(f"reward must be a cige_fast.Reward, not {type(reward).__name__}")
    if not isinstance(generated, Tensor) or generated.dtype not in FLOATS:
        kind = generated.dtype if isinstance(generated, Tensor) else type(generated).__name__
        raise TypeError(f"generated must be a floating-point tensor to take a gradient, not {kind}")
    check_choice(estimator, "estimator", get_args(Estimator))
    check_choice(baseline, "baseline", get_args(Baseline))
    as_integer(samples, "samples", 1, MAX_SAMPLES)
    as_integer(candidates, "candidates", 2, MAX_K)
    as_number(temperature, "temperature", 1e-6, 1e6)
    as_number(noise, "noise", 1e-6, 1)
    ours, theirs = reward.parse(generated, reference)
    check_batch_sizes(ours.count, theirs.samples)
    if not ours.count:
        raise ValueError("generated holds no images")
    if samples * (ours.count if baseline == "batch" else 1) < 2:
        raise ValueError(f"the {baseline} baseline needs another sample; pass samples=2 or more")
    sampling = _Sampling(
        estimator=estimator,
        baseline=baseline,
        samples=samples,
        candidates=candidates,
        temperature=temperature,
        noise=noise,
        generator=generator,
    )

    device = reward.working_device(generated.device)
    low, high = reward.value_range
    pixels = channels_first(generated, "generated").to(device)
    with torch.autocast(device.type, enabled=False):
        unit = traced_unit(pixels, low, high - low, reward.backend)
        if estimator == "credit":  # the other two are meant to have no bias
            unit = ignoring_pattern(unit)
        if reward.size == "native":
            # From here on, each tile is an image of its own.
            tiling = Tiling.of((unit.shape[2], unit.shape[3]), reward.tokenizer, reward.index.n)
            unit = torch.stack(tiling.cut(unit), 1).flatten(0, 1)
            tiles = by_tile(tiling, reward.tiled_references(theirs, device), range(ours.count))
            judge = _Judge(reward, tiles, tiling.tile, device)
        else:
            judge = _Judge(reward, theirs, reward.size, device)
        estimate = _perturb_pixels if estimator == "pixels" else _draw_tokens
        scores, surrogate = estimate(judge, unit, sampling)
    if reward.check and has_nan(scores):
        reward.explain_nan(ours, theirs)
    only_gradient = (surrogate.detach() - surrogate) / len(unit)
    return (only_gradient - scores.mean()).to(generated.device)


class _Judge:
    """Applies an op on pairs to [samples, B, H, W] tokens and each image's references."""

    def __init__(
        self, reward: Reward, references: References, size: Size, device: torch.device
    ) -> None:
        self.reward = reward
        self.references = references
        self.size = size  # at which images are encoded
        self.others = reward.reference_tokens(references, device)

    def __call__(self, op: PairOp, tokens: Tensor) -> Tensor:
        reward = self.reward
        samples = len(tokens)
        settings = score_settings(reward.index, reward.beta, reward.tf)

        def on_pairs(ours: Tensor, theirs: Tensor) -> Tensor:
            theirs = theirs.view(len(ours), -1, *theirs.shape[-2:])
            return op(ours, theirs, reward.index.table, settings, reward.backend)

        means = self.references.repeated(samples).average(
            on_pairs, tokens.flatten(0, 1), self.others.repeat(samples, 1, 1)
        )
        return means.unflatten(0, (samples, -1))


def _draw_tokens(judge: _Judge, unit: Tensor, sampling: _Sampling) -> _Estimate:
    """REINFORCE on tokens that are drawn from each latent's nearest codes."""
    reward = judge.reward
    tokenizer = reward.tokenizer
    if not isinstance(tokenizer, Quantizer):
        raise ValueError(
            f"estimator={sampling.estimator!r} needs a tokenizer with an encoder and a codebook, "
            'and this one gives only ids; pass estimator="pixels"'
        )
    resized = traced_resize(unit, *judge.size)
    latents = tokenizer.traced_latents(resized, reward.precision, reward.backend)
    policy = TokenPolicy(
        latents, tokenizer.codebook, sampling.candidates, sampling.temperature, reward.backend
    )
    scores = judge(score, policy.ids[:, 0].view(1, *policy.shape))
    choices = policy.draw(sampling.samples, sampling.generator)
    tokens = policy.tokens(choices)
    if sampling.estimator == "credit":
        rewards = judge(credit, tokens)
    else:
        rewards = judge(score, tokens)[..., None, None]
    return _Estimate(scores[0], policy.surrogate(choices, advantages(rewards, sampling.baseline)))


def _perturb_pixels(judge: _Judge, unit: Tensor, sampling: _Sampling) -> _Estimate:
    """REINFORCE on Gaussian noise that is added to the pixels."""
    reward = judge.reward
    generator = sampling.generator
    noise = torch.randn(
        (sampling.samples, *unit.shape),
        generator=generator,
        dtype=torch.float32,
        device=unit.device if generator is None else generator.device,
    ).to(unit.device)
    noisy = (unit.detach() + sampling.noise * noise).clamp(0, 1)
    images = Images(torch.cat([unit.detach()[None], noisy]).flatten(0, 1), "generated", (0, 1))
    tokens = reward.tokenizer.tokens(
        [images], judge.size, unit.device, reward.precision, reward.backend
    )
    scores = judge(score, tokens.unflatten(0, (sampling.samples + 1, -1)))
    weights = advantages(scores[1:], sampling.baseline)[..., None, None, None]
    slopes = (weights * noise).mean(0) / sampling.noise
    return _Estimate(scores[0], (unit * slopes).sum())
