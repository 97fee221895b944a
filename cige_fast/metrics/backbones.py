"""Networks that give each image's features, and its class logits if they have a classifier."""

import abc
import io
import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from cige_fast.base import storage
from cige_fast.base.checks import as_tensor
from cige_fast.base.choices import INCEPTION
from cige_fast.base.extras import require
from cige_fast.base.numerics import fixed_numerics
from cige_fast.base.scalars import as_integer
from cige_fast.data.images import Images
from cige_fast.models import pretrained
from cige_fast.models.probe import check_repeatable

INCEPTION_WIDTH = 2048
# The published file is named for the first digits of its SHA-256.
_STANDARD_WEIGHTS = "6726825d"


class Outputs(NamedTuple):
    """What a backbone gives for N images."""

    features: Tensor  # [N, D]
    logits: Tensor  # [N, classes]; [N, 0] without a classifier

    @classmethod
    def join(cls, parts: Sequence["Outputs"]) -> "Outputs":
        """The outputs of several batches as one, on the CPU."""
        features = torch.cat([part.features for part in parts])
        logits = torch.cat([part.logits for part in parts])
        return cls(features.cpu(), logits.cpu())


class Backbone(abc.ABC):
    """A network whose features the metrics of distributions compare."""

    name: str  # features compare only under equal names
    classifies: bool

    @abc.abstractmethod
    def __call__(self, images: Sequence[np.ndarray]) -> Outputs:
        """The features and logits of uint8 [H, W, 3] images of any sizes."""

    @property
    def is_standard(self) -> bool:
        """Whether it is the Inception of published figures, with its published weights."""
        return self.name == INCEPTION

    @property
    def distance_name(self) -> str:
        """What its Fréchet distance is called. Only the standard backbone gives an FID."""
        return "fid" if self.is_standard else "frechet_distance"

    @property
    def score_name(self) -> str:
        """What its classifier's score is called. Only the standard backbone gives an IS."""
        return "inception_score" if self.is_standard else "classifier_score"


class Inception(Backbone):
    """The Inception-v3 of published FID and IS figures, with TensorFlow's resizing."""

    classifies = True

    def __init__(self, weights: Path | None, device: torch.device) -> None:
        module = require("torch_fidelity.feature_extractor_inceptionv3", "inception")
        if weights is None:
            try:
                weights = pretrained.download(module.URL_INCEPTION_V3, _STANDARD_WEIGHTS)
            except (OSError, RuntimeError) as error:
                raise OSError(
                    f"cannot download {module.URL_INCEPTION_V3} ({error}); "
                    "pass that file as the backbone, or choose another backbone"
                ) from error
        digest = storage.file_digest(weights)
        self.name = INCEPTION
        if not digest.startswith(_STANDARD_WEIGHTS):
            self.name = f"{INCEPTION} with other weights ({digest[:12]})"
        try:
            # torch-fidelity would run any code in a pickle, so it gets one with only the tensors.
            checked = io.BytesIO()
            torch.save(torch.load(weights, "cpu", weights_only=True), checked)
            checked.seek(0)
            network = module.FeatureExtractorInceptionV3(
                INCEPTION, ["2048", "logits_unbiased"], checked
            )
        except Exception as error:
            raise ValueError(f"{weights} does not hold Inception-v3's weights: {error}") from error
        for layer in network.modules():
            if isinstance(layer, module.BasicConv2d):
                layer.conv = nn.utils.fuse_conv_bn_eval(layer.conv, layer.bn)
                layer.bn = nn.Identity()
        self.network = pretrained.for_inference(network, device)
        self.device = device

    def __call__(self, images: Sequence[np.ndarray]) -> Outputs:
        parts = []
        with fixed_numerics(self.device, "fp32"):
            for _, alike in itertools.groupby(images, lambda image: image.shape):
                pixels = as_tensor(np.stack(list(alike)), "images").to(self.device)
                parts.append(Outputs(*self.network(pixels.permute(0, 3, 1, 2))))
        return Outputs.join(parts)


class Pretrained(Backbone):
    """A transformers vision model's pooled features, of the whole image resized to a square."""

    def __init__(self, source: str, size: int, device: torch.device) -> None:
        transformers = require("transformers", "metrics")
        kinds = transformers.AutoConfig.from_pretrained(source).architectures or []
        self.classifies = any(kind.endswith("ForImageClassification") for kind in kinds)
        model = pretrained.load(
            "AutoModelForImageClassification" if self.classifies else "AutoModel", source, "metrics"
        )
        self.model = pretrained.for_inference(getattr(model, "vision_model", model), device)
        self.options = pretrained.any_size(self.model)
        mean, std = pretrained.normalisation(source, "metrics")
        self.mean = torch.tensor(mean, dtype=torch.float32, device=device).view(3, 1, 1)
        self.std = torch.tensor(std, dtype=torch.float32, device=device).view(3, 1, 1)
        self.size = as_integer(size, "the backbone's size", 32, 2048)
        self.device = device
        self.name = f"{pretrained.identity(source)} at {size} px"
        check_repeatable(
            lambda unit: self._run(unit.to(device)).features, (size, size), f"the backbone {source}"
        )

    def __call__(self, images: Sequence[np.ndarray]) -> Outputs:
        batch = Images(list(images), "images", (0, 1))
        chunks = batch.chunks((self.size, self.size), self.device, "auto")
        with fixed_numerics(self.device, "fp32"):
            return Outputs.join([self._run(pixels.unit("auto")) for pixels in chunks])

    def _run(self, unit: Tensor) -> Outputs:
        inputs: dict[str, Any] = {"pixel_values": (unit - self.mean) / self.std, **self.options}
        if not self.classifies:
            output = self.model(**inputs)
            pooled = getattr(output, "pooler_output", None)
            features = (output.last_hidden_state[:, 0] if pooled is None else pooled).flatten(1)
            return Outputs(features, features[:, :0])
        seen: list[Tensor] = []  # the features are what the classifier is given
        with self.model.classifier.register_forward_pre_hook(lambda _, given: seen.extend(given)):
            logits = self.model(**inputs).logits
        return Outputs(seen[0].flatten(1), logits)


def load_backbone(
    name: str = INCEPTION, size: int | None = None, device: torch.device | str = "cpu"
) -> Backbone:
    """The standard Inception, a file of its weights, or a transformers model's name or folder."""
    if name != INCEPTION and not Path(name).is_file():
        return Pretrained(name, 224 if size is None else size, torch.device(device))
    if size not in (None, 299):
        raise ValueError(f"Inception takes images of 299 px, not {size}")
    return Inception(None if name == INCEPTION else Path(name), torch.device(device))
