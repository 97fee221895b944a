"""A reward on so few tokens that the gradient of its expectation can be summed exactly."""

import itertools

import torch

import cige_fast as cige
from cige_fast.rl import reward_loss
from cige_fast.tokenizers import EncoderTokenizer

TEMPERATURE, NOISE = 0.25, 0.05


class Problem:
    """Two images, whose pixels are their own latents, and a few codes near mid-grey."""

    def __init__(self, size, codes, beta=0.25, metric="l2", seed=0, tf="log"):
        generator = torch.Generator().manual_seed(seed)
        self.codes = 0.5 + 0.1 * torch.randn(codes, 3, generator=generator)
        self.images = self.codes.mean(0)[:, None, None] + 0.03 * torch.randn(
            2, 3, *size, generator=generator
        )
        self.references = torch.randint(codes, (2, *size), generator=generator)
        tokenizer = EncoderTokenizer(
            torch.nn.Identity(), self.codes, input_range=(0, 1), metric=metric, size=size
        )
        corpus = torch.randint(codes, (50, 2, 3), generator=generator)
        self.reward = cige.Reward(tokenizer, cige.Index.build([corpus]), beta, tf)
        self.metric = metric
        self.grids = torch.tensor(list(itertools.product(range(codes), repeat=size[0] * size[1])))

    def _probabilities(self, pixels, estimator):
        codes = self.codes.double()
        if self.metric == "cosine":
            pixels, codes = (x / x.norm(dim=1, keepdim=True) for x in (pixels, codes))
        distances = (pixels[:, None] - codes).square().sum(2)
        if estimator == "pixels":  # with two codes, the noise decides on which side of a plane
            [gap] = torch.pdist(codes)
            return torch.special.ndtr((distances.flip(1) - distances) / (2 * gap * NOISE))
        spacing = torch.cdist(codes, codes).square().amax(1)[distances.argmin(1)]
        return (-distances / (TEMPERATURE * spacing[:, None])).softmax(1)

    def exact(self, estimator):
        """The gradient of minus the mean expected reward."""
        images, total = self.images.double().requires_grad_(), 0
        for image, reference in zip(images, self.references, strict=True):
            grids = self.grids.view(-1, *reference.shape)
            rewards = self.reward.score_tokens(grids, reference.expand_as(grids))
            chances = self._probabilities(image.flatten(1).T, estimator).T.gather(0, self.grids)
            total = total - (chances.prod(1) * rewards).sum() / len(images)
        return torch.autograd.grad(total, images)[0].flatten()

    def estimates(self, count, **options):
        """[count, pixels] independent estimates."""
        options |= {"temperature": TEMPERATURE, "noise": NOISE}
        return gradients(self.reward, self.images, self.references, count, **options)


def gradients(reward, images, references, count, seed=0, **options):
    generator, images = torch.Generator().manual_seed(seed), images.clone().requires_grad_()
    losses = (
        reward_loss(reward, images, references, generator=generator, **options)
        for _ in range(count)
    )
    return torch.stack([torch.autograd.grad(loss, images)[0].flatten() for loss in losses]).double()
