"""The trainable networks of the VQ-VAE. Scoring uses only the encoder's folded weights."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from cige_fast.tokenizers.vqvae import LATENT_DIM, LAYERS, PATCH

RARE = 0.15  # a code with less than this much of an even share of the latents is reseeded


def _to_patches(images: Tensor) -> Tensor:
    """[B, 3, H, W] -> [B, 48, H/4, W/4], channels ordered (row, column, colour)."""
    return F.pixel_unshuffle(images, PATCH).unflatten(1, (3, -1)).transpose(1, 2).flatten(1, 2)


def _smooth_filters() -> Tensor:
    """The first layer's initial weights. Rough ones would stay sensitive to single pixels."""
    channels, kernel, _ = LAYERS[0]
    side = kernel * PATCH
    window = torch.hann_window(side + 2, periodic=False)[1:-1]
    smooth = F.interpolate(torch.randn(channels, 3, 4, 4), size=side, mode="bicubic")
    return _to_patches(0.05 * smooth * window * window[:, None])


class Encoder(nn.Module):
    """Images in [0, 1] to latents of unit variance, at an eighth of the resolution."""

    def __init__(self) -> None:
        super().__init__()
        self.convs: list[nn.Conv2d] = []
        self.norms: list[nn.BatchNorm2d] = []
        self.layers = nn.Sequential()
        width = 3 * PATCH**2
        for number, (channels, kernel, stride) in enumerate(LAYERS, 1):
            hidden = number < len(LAYERS)
            # Zero padding would give all photos the same border tokens.
            conv = nn.Conv2d(
                width,
                channels,
                kernel_size=kernel,
                stride=stride,
                padding=(kernel - stride) // 2,
                bias=False,
                padding_mode="replicate",
            )
            norm = nn.BatchNorm2d(channels, affine=hidden, momentum=0.02)
            self.convs.append(conv)
            self.norms.append(norm)
            self.layers.extend([conv, norm, nn.ReLU()] if hidden else [conv, norm])
            width = channels
        self.convs[0].weight.data = _smooth_filters()

    def forward(self, images: Tensor) -> Tensor:
        """[B, 3, H, W] -> [B, LATENT_DIM, H / 8, W / 8]."""
        patches = _to_patches(images - 0.5).contiguous(memory_format=torch.channels_last)
        return self.layers(patches)

    def folded(self) -> dict[str, Tensor]:
        """Each layer's weight and bias, with its normalisation and the input's offset folded in."""
        weights: dict[str, Tensor] = {}
        for number, (conv, norm) in enumerate(zip(self.convs, self.norms, strict=True)):
            fused = nn.utils.fuse_conv_bn_eval(conv.eval(), norm.eval())
            weights |= fused.state_dict(prefix=f"layers.{number}.")
        weights["layers.0.bias"] -= 0.5 * weights["layers.0.weight"].sum((1, 2, 3))
        return weights


class Decoder(nn.Sequential):
    """Quantised latents back to images; it only serves to train the encoder."""

    def __init__(self) -> None:
        super().__init__(
            nn.Conv2d(LATENT_DIM, 128, 3, padding=1),
            nn.BatchNorm2d(128),
            nn.ReLU(),
            nn.ConvTranspose2d(128, 64, 4, stride=2, padding=1),
            nn.BatchNorm2d(64),
            nn.ReLU(),
            nn.Conv2d(64, 3 * PATCH**2, 3, padding=1),
            nn.PixelShuffle(PATCH),
        )

    def forward(self, latents: Tensor) -> Tensor:
        """[B, LATENT_DIM, H, W] -> [B, 3, 8 H, 8 W], which starts near mid-grey."""
        return 0.5 + 0.25 * super().forward(latents)


class MovingCodebook(nn.Module):
    """Codes that follow the running mean of their latents; rarely used ones are reseeded."""

    codes: Tensor
    usage: Tensor

    def __init__(self, size: int, decay: float) -> None:
        super().__init__()
        self.decay = decay
        self.register_buffer("codes", torch.randn(size, LATENT_DIM))
        self.register_buffer("usage", torch.zeros(size))  # 1 is an even share of the latents

    @torch.no_grad()
    def forward(self, latents: Tensor, reseed: bool) -> Tensor:
        """The nearest code to each of [N, D] latents; the codes then move towards them."""
        # The codes change at every step, so an exact `Codebook` would not repay its preparation.
        norms = self.codes.square().sum(1)
        parts = latents.split(2048)
        distances = (torch.addmm(norms, part, self.codes.T, alpha=-2) for part in parts)
        ids = torch.cat([some.min(1).indices for some in distances])
        nearest = self.codes[ids]
        share = (1 - self.decay) * len(self.codes) / len(latents)
        self.usage.mul_(self.decay).index_add_(0, ids, latents.new_full(ids.shape, share))
        self.codes.index_add_(0, ids, (latents - nearest) * (share / self.usage[ids, None]))
        if reseed:
            rare = self.usage < RARE
            seeds = latents[torch.randint(len(latents), rare.shape, device=ids.device)]
            self.codes.copy_(torch.where(rare[:, None], seeds, self.codes))
            self.usage.masked_fill_(rare, 2 * RARE)
        return nearest
