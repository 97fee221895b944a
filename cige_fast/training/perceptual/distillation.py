"""Training the student to predict a pretrained teacher's features."""

import collections
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional as F
from tqdm import trange

from cige_fast.models.pyramid import Pyramid
from cige_fast.training.descent import Descent
from cige_fast.training.muon import ConvolutionMuon
from cige_fast.training.perceptual.student import Student
from cige_fast.training.perceptual.teacher import LEVELS, Teacher, under_crops
from cige_fast.training.perceptual.views import SIDE, Views, as_batch
from cige_fast.training.recipes import DistillationRecipe
from cige_fast.training.seeding import seeded

# The teacher sees one new picture a step, in groups of this many. The student sees crops of the
# most recent pictures, so it meets each several times and the teacher takes little of the time.
GROUP = 4
MOST_RECENT = 1024
FEWEST_RECENT = 64
WARM_UP_STEPS = 100
COOLING_SHARE = 0.6  # of the steps, over which the learning rate falls to 0
LARGE_CROP_SHARE = 0.25  # of the steps; larger crops end the run, as whole images are larger still


class Lesson(NamedTuple):
    """A picture for the student, and the teacher's [width, h, w] features at each level."""

    picture: Image.Image
    features: list[Tensor]


class Crops(NamedTuple):
    """The side of a step's crops, and how many it has."""

    side: int
    number: int


SMALL_CROPS = Crops(128, 16)
LARGE_CROPS = Crops(192, 8)


def distil(
    photos: Sequence[Image.Image],
    pyramid: Pyramid,
    recipe: DistillationRecipe,
    device: torch.device,
) -> Student:
    """A student that was trained on views of those photos."""
    views = Views(photos, np.random.default_rng(recipe.seed))
    kept = min(MOST_RECENT, max(FEWEST_RECENT, recipe.steps // 4))
    groups = ([views.crop() for _ in range(GROUP)] for _ in range(kept // (2 * GROUP)))
    teacher = Teacher(pyramid, (as_batch(group, device) for group in groups))
    recent: collections.deque[Lesson] = collections.deque(maxlen=kept)
    while len(recent) < FEWEST_RECENT:
        recent.extend(_lessons(views, teacher, device))
    with seeded(recipe.seed):
        student = Student(teacher.widths)
    student.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    descent = _descent(student)
    progress = trange(recipe.steps, desc="distilling", unit="step", disable=None)
    for step in progress:
        share = min(1, (step + 1) / WARM_UP_STEPS, (1 - step / recipe.steps) / COOLING_SHARE)
        descent.set_rates([recipe.learning_rate * share, recipe.learning_rate / 2 * share])
        if step % GROUP == 0:
            recent.extend(_lessons(views, teacher, device))
        crops = SMALL_CROPS if step < (1 - LARGE_CROP_SHARE) * recipe.steps else LARGE_CROPS
        lessons = [recent[i] for i in views.rng.integers(len(recent), size=crops.number)]
        corners = views.rng.integers(SIDE - crops.side + 1, size=(crops.number, 2))
        loss = _loss(student, lessons, corners, crops.side, device)
        descent.step(loss, f"at step {step}")
        if step % 50 == 0:
            progress.set_postfix(loss=loss.item())
    return student.eval()


def _descent(student: Student) -> Descent:
    """Muon for the stages' convolutions, and AdamW for all else."""
    convolutions = [weight for weight in student.stages.parameters() if weight.dim() == 4]
    others = [weight for weight in student.parameters() if weight not in set(convolutions)]
    return Descent(ConvolutionMuon(convolutions, others))


def _lessons(views: Views, teacher: Teacher, device: torch.device) -> list[Lesson]:
    """New lessons. The student must see through what sets its picture apart from the teacher's."""
    for_teacher = []
    for_student = []
    for _ in range(GROUP):
        picture = views.varied()
        if views.chance(0.06):
            # Dark pictures must stay distinct from each other, and from their bright originals.
            gain = views.dim_gain()
            for_teacher.append(views.dimmed(picture, gain**0.4))
            for_student.append(views.dimmed(picture, gain))
        else:
            for_teacher.append(picture)
            for_student.append(views.retouched(picture))
    levels = teacher(as_batch(for_teacher, device))
    return [
        Lesson(picture, [level[number] for level in levels])
        for number, picture in enumerate(for_student)
    ]


def _loss(
    student: Student, lessons: list[Lesson], corners: np.ndarray, side: int, device: torch.device
) -> Tensor:
    """The squared distance from the teacher's features under a crop of each lesson."""
    pictures = [
        lesson.picture.crop((left, top, left + side, top + side))
        for lesson, (left, top) in zip(lessons, corners.tolist(), strict=True)
    ]
    at_stride_8, *coarse = student(as_batch(pictures, device))
    predictions = [*at_stride_8.split(student.level_widths[:2], 1), *coarse]
    losses = []
    for number, (level, predicted) in enumerate(zip(LEVELS, predictions, strict=True)):
        features = torch.stack([lesson.features[number] for lesson in lessons])
        target = under_crops(features, level, torch.from_numpy(corners).to(device), side)
        losses.append(F.mse_loss(predicted, target) * target.shape[1])
    return torch.stack(losses).sum()
