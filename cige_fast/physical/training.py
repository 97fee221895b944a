"""The three methods of Guan, Xiao, Luo and Ren (2023), from a file of labels to a scorer."""

import math
import tempfile
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F
from tqdm import tqdm

from cige_fast.base import storage
from cige_fast.base.checks import as_device
from cige_fast.base.extras import require
from cige_fast.base.numerics import fixed_numerics
from cige_fast.data.batches import one_pass
from cige_fast.data.images import Images
from cige_fast.models import pretrained
from cige_fast.physical import augment, linear, loop, splits
from cige_fast.physical.assessment import ChanceWarning, assess, doubt
from cige_fast.physical.labels import Example, attribute_values, read_labels
from cige_fast.physical.network import Design, Network, load_encoder, pools, save, score_of
from cige_fast.physical.parts import Parser, ReadyMaps, Segmenter, read_mapping
from cige_fast.physical.recipe import Recipe
from cige_fast.physical.scorer import CHUNK, views_of
from cige_fast.training.seeding import seeded

NEW_HEAD = 10  # times the encoder's learning rate, as the head starts from nothing
# Of the head that the method clip trains after its encoder.
HEAD_STEPS = 1500
HEAD_BATCH = 32
HEAD_RATE = 1e-3
_NOT_GIVEN = -1  # the target of an attribute that an example lacks


def train(
    label_file: storage.PathLike,
    output: storage.PathLike,
    recipe: Recipe = Recipe(),  # noqa: B008
    device: torch.device | str = "cpu",
) -> dict[str, Any]:
    """Writes a scorer to a new folder, and returns its report.

    The report's "test" has the figures on held-out groups. If they may be chance, "informative"
    is False, and there is a `ChanceWarning`.
    """
    recipe = recipe.completed()
    device = as_device(device)
    examples = read_labels(Path(label_file))
    require("sklearn", "physical")
    with (
        storage.new_folder(output) as folder,
        tempfile.TemporaryFile(dir=folder) as scratch,
        seeded(recipe.seed, device),  # for the head's first weights, and for dropout
    ):
        kind = _Tuning if recipe.epochs else _Probing
        run = kind(examples, recipe, device)
        run.read_images(scratch)
        outcome = run.fit()
        groups = splits.groups_of(examples)[outcome.tested]
        figures = assess(run.labels[outcome.tested], outcome.scores, groups)
        reason = doubt(figures)
        report = {
            "method": recipe.method,
            "model": pretrained.identity(str(recipe.model)),
            "cross_validated": kind is _Probing,
            "split": {name: len(part) for name, part in run.parts.items()},
            "best": outcome.best,
            "test": figures,
            "informative": reason is None,
        }
        digests = sorted(examples[number].digest for number in run.seen)
        save(folder, run.network, torch.tensor(digests), report)
    if reason:
        warnings.warn(f"the scorer {output} {reason}", ChanceWarning, stacklevel=2)
    return report


class _Outcome(NamedTuple):
    best: dict[str, dict[str, float]]  # for each stage, what validation chose
    tested: np.ndarray  # the numbers of the examples that have a held-out score
    scores: np.ndarray


def _parser(examples: Sequence[Example], recipe: Recipe) -> Parser | None:
    if recipe.method != "parts":
        return None
    if not recipe.segmenter:
        return ReadyMaps.of([example.image for example in examples])
    mapping = read_mapping(Path(recipe.part_labels)) if recipe.part_labels else None
    return Segmenter(recipe.segmenter, mapping)


class _Run:
    """The network and the examples of a training. Examples go by their numbers."""

    parts: dict[str, np.ndarray]
    seen: np.ndarray  # the examples that shape the scorer
    views: np.ndarray

    def __init__(
        self, examples: Sequence[Example], recipe: Recipe, device: torch.device, taught: np.ndarray
    ) -> None:
        self.examples = examples
        self.recipe = recipe
        self.device = device
        self.is_clip = recipe.method == "clip"
        encoder = load_encoder(str(recipe.model), recipe.method)
        design = Design(
            method=recipe.method,
            normalisation=pretrained.normalisation(str(recipe.model), "physical"),
            size=recipe.size,
            attributes=attribute_values([examples[i] for i in taught]) if self.is_clip else {},
            has_hidden_layer=self.is_clip and bool(recipe.epochs),
            is_pooled=pools(encoder),
        )
        self.network = Network(design, encoder, _parser(examples, recipe)).to(device)
        self.labels = np.array([example.label for example in examples])
        rows: list[Any] = [self.labels]
        for name, values in self.network.attributes.items():
            places = {value: place for place, value in enumerate(values)}
            rows.append([places.get(one.attributes.get(name, ""), _NOT_GIVEN) for one in examples])
        self.targets = np.array(rows)  # [1 + attributes, examples]

    def read_images(self, scratch: IO[bytes]) -> None:
        """Keeps the views on disk, so that memory does not limit the number of images."""
        shape = len(self.examples), 3, self.recipe.size, self.recipe.size
        self.views = np.memmap(scratch, np.uint8, "w+", shape=shape)
        free = iter(self.views)

        def store(batch: list[np.ndarray]) -> None:
            images = Images(batch, "images", (0, 1))
            for view in views_of(self.network, images, self.device).cpu().numpy():
                next(free)[:] = view

        one_pass([example.image for example in self.examples], {"views": store}, "reading")

    def views_at(self, some: np.ndarray) -> Tensor:
        return torch.from_numpy(self.views[some]).to(self.device)

    @torch.no_grad()
    def embeddings(self, some: np.ndarray, mirrored: bool = False) -> Tensor:
        """As the scorer will compute them."""
        self.network.eval()
        parts = []
        for start in tqdm(range(0, len(some), CHUNK), "embedding", unit="batch", disable=None):
            views = self.views_at(some[start : start + CHUNK])
            with fixed_numerics(self.device, "fp32"):
                parts.append(self.network.embed(views.flip(3) if mirrored else views))
        return torch.cat(parts)


class _Probing(_Run):
    """A linear head on the frozen encoder: cross-validated, and then fitted to all the images."""

    def __init__(self, examples: Sequence[Example], recipe: Recipe, device: torch.device) -> None:
        folds = splits.folds(examples, recipe.seed)
        self.parts = {f"fold {number}": fold for number, fold in enumerate(folds, 1)}
        self.seen = np.arange(len(examples))
        super().__init__(examples, recipe, device, taught=self.seen)

    def fit(self) -> _Outcome:
        # A mirror image would contradict the attribute of direction.
        mirrors = [False] if self.is_clip else [False, True]
        embeddings = torch.stack([self.embeddings(self.seen, mirrored) for mirrored in mirrors])
        head = self.network.head
        head.adapt_to(embeddings.flatten(0, 1))
        features = head.standardised(embeddings).cpu().numpy()
        found = linear.cross_validate(features, self.labels, list(self.parts.values()))
        layers = [linear.fit(features, targets, found.penalty) for targets in self.targets]
        weights = {
            "weight": torch.from_numpy(np.concatenate([layer.weight for layer in layers])),
            "bias": torch.from_numpy(np.concatenate([layer.bias for layer in layers])),
        }
        head[-1].load_state_dict(weights)
        best = {"head": {"penalty": found.penalty, "validation_loss": found.loss}}
        return _Outcome(best, tested=self.seen, scores=found.scores)


class _Tuning(_Run):
    """The encoder is trained too. That costs too much to repeat, so the images are split once."""

    def __init__(self, examples: Sequence[Example], recipe: Recipe, device: torch.device) -> None:
        self.parts = splits.split(examples, recipe.seed)
        self.seen = np.concatenate([self.parts["train"], self.parts["validation"]])
        self.rng = np.random.default_rng(recipe.seed)
        super().__init__(examples, recipe, device, taught=self.parts["train"])

    def fit(self) -> _Outcome:
        best = {"encoder": self._fit_encoder()}
        if self.is_clip:
            best["head"] = self._fit_head()
        test = self.parts["test"]
        with torch.no_grad():
            scores = score_of(self.network.classify(self.embeddings(test))[0])
        return _Outcome(best, tested=test, scores=scores.cpu().numpy())

    def _fit_encoder(self) -> dict[str, float]:
        network = self.network
        if not self.is_clip:
            network.head.adapt_to(self.embeddings(self._shuffled()[: 2 * CHUNK]))
        rate = self.recipe.learning_rate or 0
        return loop.fit(
            network,
            {network.encoder: rate, network.head: NEW_HEAD * rate},
            self._contrastive_loss() if self.is_clip else self._classifying_loss,
            order=self._balanced if self.is_clip else self._shuffled,
            validation=self.parts["validation"],
            epochs=self.recipe.epochs or 0,
            batch_size=self.recipe.batch_size,
            about="encoder",
        )

    def _fit_head(self) -> dict[str, float]:
        head = self.network.head
        train = self.parts["train"]
        known = self.embeddings(self.seen)
        embeddings = known.new_zeros(len(self.examples), known.shape[1])
        embeddings[self.seen] = known
        head.adapt_to(embeddings[train])
        return loop.fit(
            head,
            {head: HEAD_RATE},
            lambda some: self._head_loss(embeddings[some], some),
            order=self._shuffled,
            validation=self.parts["validation"],
            epochs=max(5, min(100, HEAD_STEPS * HEAD_BATCH // len(train))),
            batch_size=HEAD_BATCH,
            about="head",
        )

    def _shuffled(self) -> np.ndarray:
        return self.rng.permutation(self.parts["train"])

    def _balanced(self) -> np.ndarray:
        """An order in which the classes alternate, and the rarer one repeats."""
        train = self.parts["train"]
        each = math.ceil(len(train) / 2)
        columns = []
        for label in 0, 1:
            shuffled = self.rng.permutation(train[self.labels[train] == label])
            columns.append(np.resize(shuffled, each))
        return np.stack(columns, 1).flatten()

    def _autocast(self) -> torch.autocast:
        enabled = self.recipe.mixed_precision == "bf16"
        return torch.autocast(self.device.type, torch.bfloat16, enabled)

    def _traced_embeddings(self, some: np.ndarray) -> Tensor:
        """With a gradient, and in training of augmented views."""
        views = self.views_at(some)
        # A mirror image would contradict the direction in a caption.
        if self.network.training and not self.is_clip:
            change = augment.moved if self.network.parser else augment.flipped
            views = change(views, self.rng)
        with self._autocast():
            return self.network.embed(views).float()

    def _head_loss(self, embeddings: Tensor, some: np.ndarray) -> Tensor:
        """The label's cross-entropy, plus in training the mean of the attributes'."""
        targets = torch.from_numpy(self.targets[:, some]).to(self.device)
        label, *others = (
            F.cross_entropy(logits, wanted, ignore_index=_NOT_GIVEN, reduction="none").mean()
            for logits, wanted in zip(self.network.classify(embeddings), targets, strict=True)
        )
        if others and self.network.head.training:
            return label + sum(others) / len(others)
        return label

    def _classifying_loss(self, some: np.ndarray) -> Tensor:
        return self._head_loss(self._traced_embeddings(some), some)

    def _contrastive_loss(self) -> loop.Loss:
        """CLIP's loss, in which images with the same caption share it."""
        model = self.network.encoder
        transformers = require("transformers", "physical")
        tokenizer = transformers.AutoTokenizer.from_pretrained(self.recipe.model)

        def loss(some: np.ndarray) -> Tensor:
            texts, own = np.unique([self.examples[i].caption() for i in some], return_inverse=True)
            with self._autocast():
                inputs = pretrained.tokenized(model, tokenizer, texts.tolist()).to(self.device)
                captions = model.get_text_features(**inputs).pooler_output.float()
            scale = model.logit_scale.exp().clamp_max(100)
            logits = scale * F.normalize(self._traced_embeddings(some)) @ F.normalize(captions).T
            pairs = F.one_hot(torch.from_numpy(own)).to(logits)  # [images, captions]
            by_image = F.cross_entropy(logits, pairs)
            by_caption = F.cross_entropy(logits.T, (pairs / pairs.sum(0)).T)
            return (by_image + by_caption) / 2

        return loss
