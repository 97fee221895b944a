"""A perceptual distance between images, for training."""

from torch import Tensor, nn
from torch.nn import functional as F

from cige_fast.models import pretrained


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
        # ImageNet's mean and deviation, averaged over the colours.
        ours, theirs = (decoded - 0.45) / 0.226, (images - 0.45) / 0.226
        loss = decoded.new_zeros(())
        for stage in self.stages:
            ours, theirs = stage(ours), stage(theirs)
            loss = loss + (1 - F.cosine_similarity(ours.float(), theirs.float())).mean()
        return loss
