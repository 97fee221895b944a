"""A loss whose gradient estimates that of the expected CIGE. docs/rl.md compares the estimators."""

from typing import get_args

import torch
from torch import Tensor

from cige_fast.base.checks import FLOATS, as_integer, as_number, check_choice
from cige_fast.data.images import Images, channels_first, resize
from cige_fast.ops import patches
from cige_fast.ops.credit import credit
from cige_fast.ops.nearest import MAX_K
from cige_fast.ops.score import PairOp, score
from cige_fast.references import References, ReferencesLike
from cige_fast.reward import Reward
from cige_fast.rl.policy import TokenPolicy
from cige_fast.rl.recipes import MAX_SAMPLES, SAMPLES, TEMPERATURE, Baseline, Estimator
from cige_fast.scoring import check_batch_sizes, has_nan, score_settings
from cige_fast.tokenizers.protocol import Quantizer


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
            "credit" rewards each token by its own blocks instead, for far less variance.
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
    if estimator != "pixels" and not isinstance(reward.tokenizer, Quantizer):
        raise ValueError(
            f"estimator={estimator!r} needs a tokenizer with an encoder and a codebook, "
            'and this one gives only ids; pass estimator="pixels"'
        )

    device, (low, high) = reward.device or generated.device, reward.value_range
    pixels = channels_first(generated, "generated").to(device)
    with torch.autocast(device.type, enabled=False):
        unit = patches.reference(pixels, 1, low, high - low).permute(0, 3, 1, 2)
        judge = _Judge(reward, theirs, device)
        if estimator == "pixels":
            scores, surrogate = _perturb_pixels(judge, unit, baseline, samples, noise, generator)
        else:
            assert isinstance(tokenizer := reward.tokenizer, Quantizer)
            latents = tokenizer.traced_latents(resize(unit, reward.size), reward.precision)
            policy = TokenPolicy(
                latents, tokenizer.codebook, candidates, temperature, reward.backend
            )
            scores = judge(score, policy.ids[:, 0].view(1, *policy.shape))
            choices = policy.draw(samples, generator)
            tokens = policy.tokens(choices)
            rewards = (
                judge(credit, tokens)
                if estimator == "credit"
                else judge(score, tokens)[..., None, None]
            )
            surrogate = policy.surrogate(choices, advantages(rewards, baseline))
    if reward.check and has_nan(scores):
        reward.explain_nan(ours, theirs)
    return ((surrogate.detach() - surrogate) / ours.count - scores.mean()).to(generated.device)


class _Judge:
    """Applies an op on pairs to [samples, B, H, W] tokens and each image's references."""

    def __init__(self, reward: Reward, references: References, device: torch.device) -> None:
        self.reward, self.references = reward, references
        self.others = reward.reference_tokens(references, device)

    def __call__(self, op: PairOp, tokens: Tensor) -> Tensor:
        reward, index, samples = self.reward, self.reward.index, len(tokens)
        settings = score_settings(index, reward.beta, reward.tf)

        def on_pairs(ours: Tensor, theirs: Tensor) -> Tensor:
            theirs = theirs.view(len(ours), -1, *theirs.shape[-2:])
            return op(ours, theirs, index.table, settings, reward.backend)

        means = self.references.repeated(samples).average(
            on_pairs, tokens.flatten(0, 1), self.others.repeat(samples, 1, 1)
        )
        return means.unflatten(0, (samples, -1))


def _perturb_pixels(
    judge: _Judge,
    unit: Tensor,
    baseline: Baseline,
    samples: int,
    deviation: float,
    generator: torch.Generator | None,
) -> tuple[Tensor, Tensor]:
    """The images' scores, and a surrogate for REINFORCE on Gaussian noise."""
    reward, device = judge.reward, unit.device if generator is None else generator.device
    noise = torch.randn(samples, *unit.shape, generator=generator, device=device).to(unit.device)
    noisy = (unit.detach() + deviation * noise).clamp(0, 1)
    images = Images(torch.cat([unit.detach()[None], noisy]).flatten(0, 1), "generated", (0, 1))
    tokens = reward.tokenizer.tokens(
        images, reward.size, unit.device, reward.precision, reward.backend
    )
    scores = judge(score, tokens.unflatten(0, (samples + 1, -1)))
    slopes = (advantages(scores[1:], baseline)[..., None, None, None] * noise).mean(0) / deviation
    return scores[0], (unit * slopes).sum()
