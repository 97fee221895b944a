"""A perceptual distance between images, for training."""

from torch import Tensor, nn
from torch.nn import functional as F

from cige_fast.models import pretrained

# Of ImageNet's pixels, averaged over the colours.
_MEAN = 0.45
_DEVIATION = 0.226


class PerceptualLoss(nn.Module):
    """Distance between unit-length features of a frozen ResNet's stem and first stage."""

    def __init__(self, name: str) -> None:
        super().__init__()
        model = pretrained.load(
            "ResNetForImageClassification",
            name,
            "tokenizers",
            unused=("classifier.",),
            use_safetensors=True,
        )
        resnet = model.resnet.requires_grad_(False)
        self.stages = nn.ModuleList([resnet.embedder, resnet.encoder.stages[0]]).eval()

    def forward(self, decoded: Tensor, images: Tensor) -> Tensor:
        """The mean distance between two [B, 3, H, W] batches in [0, 1]."""
        ours = (decoded - _MEAN) / _DEVIATION
        theirs = (images - _MEAN) / _DEVIATION
        loss = decoded.new_zeros(())
        for stage in self.stages:
            ours = stage(ours)
            theirs = stage(theirs)
            loss = loss + (1 - F.cosine_similarity(ours.float(), theirs.float())).mean()
        return loss
