"""The three methods of Guan, Xiao, Luo and Ren (2023), from a file of labels to a scorer."""

import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F
from tqdm import tqdm

from cige_fast.base import storage
from cige_fast.base.extras import require
from cige_fast.base.numerics import fixed_numerics
from cige_fast.data.batches import one_pass
from cige_fast.data.images import Images
from cige_fast.models import pretrained
from cige_fast.physical import augment, labels
from cige_fast.physical.loop import Loss, fit
from cige_fast.physical.network import Network
from cige_fast.physical.parts import ReadyMaps, Segmenter, read_mapping
from cige_fast.physical.recipe import Recipe
from cige_fast.physical.scorer import CHUNK, assess, views_of
from cige_fast.training.seeding import seeded

NEW_HEAD = 10  # times the encoder's learning rate, as the head starts from nothing
HEAD_STEPS, HEAD_BATCH, HEAD_RATE = 1500, 32, 1e-3


def train(
    label_file: storage.PathLike,
    output: storage.PathLike,
    recipe: Recipe = Recipe(),  # noqa: B008
    device: torch.device | str = "cpu",
) -> dict[str, Any]:
    """Writes a scorer to a new folder, and returns its figures on the test part."""
    recipe, examples = recipe.completed(), labels.read_labels(Path(label_file))
    require("sklearn", "physical")
    with (
        storage.new_folder(output) as folder,
        tempfile.TemporaryFile(dir=folder) as scratch,
        seeded(recipe.seed, device),
    ):
        run = _Run(examples, recipe, torch.device(device), scratch)
        report = run.finish()
        seen = [examples[i].digest for part in ("train", "validation") for i in run.parts[part]]
        run.network.save(folder, torch.tensor(sorted(seen)), report)
    return report


class _Run:
    def __init__(
        self, examples: Sequence[labels.Example], recipe: Recipe, device: torch.device, scratch: IO
    ) -> None:
        self.examples, self.recipe, self.device = examples, recipe, device
        self.parts, self.rng = (
            labels.split(examples, recipe.seed),
            np.random.default_rng(recipe.seed),
        )
        files, parser = [example.image for example in examples], None
        if recipe.method == "parts":
            mapping = read_mapping(Path(recipe.part_labels)) if recipe.part_labels else None
            parser = (
                Segmenter(recipe.segmenter, mapping) if recipe.segmenter else ReadyMaps.of(files)
            )
        attributes = (
            labels.attribute_values([examples[i] for i in self.parts["train"]])
            if recipe.method == "clip"
            else {}
        )
        self.model = str(recipe.model)
        normalisation = pretrained.normalisation(self.model, "physical")
        self.network = network = Network(
            recipe.method, self.model, normalisation, recipe.size, attributes, parser
        ).to(device)
        columns = [[example.label for example in examples]]
        for name, values in network.attributes.items():
            places = {value: place for place, value in enumerate(values)}
            columns.append([places.get(one.attributes.get(name, ""), -1) for one in examples])
        self.targets = torch.tensor(columns, device=device)  # -1 where none is given
        # On disk, so that memory does not limit the number of images.
        self.views = np.memmap(
            scratch, np.uint8, "w+", shape=(len(files), 3, recipe.size, recipe.size)
        )
        free = iter(self.views)

        def store(batch: list[np.ndarray]) -> None:
            for view in views_of(network, Images(batch, "images", (0, 1)), device).cpu().numpy():
                next(free)[:] = view

        one_pass(files, {"views": store}, "reading")

    def finish(self) -> dict[str, Any]:
        recipe, network, stages = self.recipe, self.network, {}
        if recipe.epochs:
            stages["encoder"] = self._fit_encoder(recipe.epochs)
        if recipe.method == "clip" or not recipe.epochs:
            stages["head"] = self._fit_head()
        test = self.parts["test"]
        with torch.no_grad():
            scores = 100 * network.eval().classify(self._frozen(test))[0].softmax(1)[:, 1]
        return {
            "method": recipe.method,
            "model": pretrained.identity(self.model),
            "split": {name: len(part) for name, part in self.parts.items()},
            "best": stages,
            "test": assess(self.targets[0, test].tolist(), scores),
        }

    def _views(self, some: np.ndarray) -> Tensor:
        return torch.from_numpy(self.views[some]).to(self.device)

    def _autocast(self) -> torch.autocast:
        return torch.autocast(
            self.device.type, torch.bfloat16, self.recipe.mixed_precision == "bf16"
        )

    def _embed(self, some: np.ndarray) -> Tensor:
        views = self._views(some)
        # A mirror image would contradict the direction in a caption.
        if self.network.training and self.recipe.method != "clip":
            views = augment.moved(views) if self.network.parser else augment.flipped(views)
        with self._autocast():
            return self.network.embed(views).float()

    @torch.no_grad()
    def _frozen(self, some: np.ndarray, mirrored: bool = False) -> Tensor:
        """As the scorer will compute them."""
        parts = []
        for start in tqdm(range(0, len(some), CHUNK), "embedding", unit="batch", disable=None):
            views = self._views(some[start : start + CHUNK])
            with fixed_numerics(self.device, "fp32"):
                parts.append(self.network.eval().embed(views.flip(3) if mirrored else views))
        return torch.cat(parts)

    def _loss(self, embeddings: Tensor, some: np.ndarray) -> Tensor:
        """The label's cross-entropy, plus in training the mean of the attributes'."""
        label, *others = (
            F.cross_entropy(logits, wanted, ignore_index=-1, reduction="none").mean()
            for logits, wanted in zip(
                self.network.classify(embeddings), self.targets[:, some], strict=True
            )
        )
        return label + sum(others) / len(others) if others and self.network.head.training else label

    def _shuffled(self) -> np.ndarray:
        return self.rng.permutation(self.parts["train"])

    def _balanced(self) -> np.ndarray:
        """The classes alternate, and the rarer one repeats."""
        train = self.parts["train"]
        classes = [train[self.targets[0, train].cpu().numpy() == label] for label in (0, 1)]
        each = -(-len(train) // 2)
        return np.stack(
            [np.resize(self.rng.permutation(own), each) for own in classes], 1
        ).flatten()

    def _contrastive(self) -> Loss:
        """CLIP's loss, in which images with the same caption share it."""
        model = self.network.encoder
        tokenizer = require("transformers", "physical").AutoTokenizer.from_pretrained(self.model)

        def loss(some: np.ndarray) -> Tensor:
            texts, own = np.unique([self.examples[i].caption() for i in some], return_inverse=True)
            with self._autocast():
                inputs = pretrained.tokenized(model, tokenizer, texts.tolist()).to(self.device)
                captions = model.get_text_features(**inputs).pooler_output.float()
            scale = model.logit_scale.exp().clamp_max(100)
            logits = scale * F.normalize(self._embed(some)) @ F.normalize(captions).T
            pairs = F.one_hot(torch.from_numpy(own)).to(logits)
            by_caption = F.cross_entropy(logits.T, (pairs / pairs.sum(0)).T)
            return (F.cross_entropy(logits, pairs) + by_caption) / 2

        return loss

    def _fit_encoder(self, epochs: int) -> dict[str, float]:
        def classifying(some: np.ndarray) -> Tensor:
            return self._loss(self._embed(some), some)

        recipe, contrastive = self.recipe, self.recipe.method == "clip"
        loss, epoch = (
            (self._contrastive(), self._balanced) if contrastive else (classifying, self._shuffled)
        )
        network, rate = self.network, float(recipe.learning_rate or 0)
        if not contrastive:
            self._standardise(self._frozen(self._shuffled()[: 2 * CHUNK]))
        rates = {network.encoder: rate, network.head: NEW_HEAD * rate}
        validation = self.parts["validation"]
        return fit(network, rates, loss, epoch, validation, epochs, recipe.batch_size, "encoder")

    def _standardise(self, embeddings: Tensor) -> None:
        head, spread = self.network.head, embeddings.std(0)
        head.centre, head.spread = embeddings.mean(0), spread.clamp_min(0.1 * spread.mean() + 1e-12)

    def _fit_head(self) -> dict[str, float]:
        train, validation = self.parts["train"], self.parts["validation"]
        head, mirrors = self.network.head, 1 if self.recipe.method == "clip" else 2
        own = torch.stack([self._frozen(train, bool(mirrored)) for mirrored in range(mirrors)])
        embeddings = own.new_zeros(mirrors, len(self.examples), own.shape[2])
        embeddings[:, train], embeddings[:, validation] = own, self._frozen(validation)
        self._standardise(own.flatten(0, 1))
        epochs = max(5, min(100, HEAD_STEPS * HEAD_BATCH // len(train)))

        def loss(some: np.ndarray) -> Tensor:
            return self._loss(embeddings[self.rng.integers(mirrors, size=len(some)), some], some)

        rates: dict[nn.Module, float] = {head: HEAD_RATE}
        return fit(head, rates, loss, self._shuffled, validation, epochs, HEAD_BATCH, "head")
