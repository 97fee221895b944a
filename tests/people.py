"""Drawn figures, labelled by construction, for the tests and the benchmarks."""

import csv

import numpy as np
from PIL import Image, ImageDraw

DEFECTS = "extra", "missing", "detached", "misproportioned"
HEAD, TORSO, UPPER_ARM, LOWER_ARM, UPPER_LEG, LOWER_LEG = range(1, 7)


def pose(number):
    """The torso's lean, and each limb's angle from straight down and bend, in degrees."""
    rng = np.random.default_rng([0, number])
    arms = [(side * rng.uniform(25, 150), side * rng.uniform(-30, 75)) for side in (-1, 1)]
    legs = [(side * rng.uniform(8, 50), side * rng.uniform(-25, 25)) for side in (-1, 1)]
    return rng.uniform(-20, 20), arms + legs


def _along(angle, length):
    return length * np.array([np.sin(np.radians(angle)), np.cos(np.radians(angle))])


def part_map(pose_number, defect, rng, size):
    """uint8 [size, size] numbers of parts. Pose, build and place vary a little."""
    lean, joints = pose(pose_number)
    limbs = []  # (is a leg, root, angle, bend, length)
    for number, (angle, bend) in enumerate(joints):
        leg, side = number >= 2, (-1, 1)[number % 2]
        root = np.array([side * (0.2, 0.12)[leg], (-0.42, 0.42)[leg]])
        length = (0.52, 0.68)[leg] * rng.uniform(0.93, 1.07)
        limbs.append([leg, root, angle + rng.normal(0, 5), bend + rng.normal(0, 5), length])
    chosen = int(rng.integers(4))
    leg, root, angle, bend, length = limbs[chosen]
    if defect == "extra":
        turn = rng.uniform(40, 60) * np.sign(root[0]) * (-1 if abs(angle) > 85 else 1)
        limbs.append([leg, root, angle + turn, bend, length])
    elif defect == "missing":
        del limbs[chosen]
    elif defect == "detached":
        limbs[chosen][1] = root + _along(angle, rng.uniform(0.45, 0.6))
    elif defect == "misproportioned":
        limbs[chosen][4] *= rng.choice([0.4, 1.8])

    width = rng.uniform(0.9, 1.1)
    strokes = [(TORSO, np.array([0, -0.3]), np.array([0, 0.3]), 0.24 * width)]
    strokes.append((HEAD, np.array([0, -0.76]), np.array([0, -0.72]), 0.2))
    for leg, root, angle, bend, length in limbs:
        joint = root + _along(angle, length)
        radius = (0.075, 0.1)[leg] * width
        strokes.append(((UPPER_ARM, UPPER_LEG)[leg], root, joint, radius))
        strokes.append(
            ((LOWER_ARM, LOWER_LEG)[leg], joint, joint + _along(angle + bend, length), radius)
        )
    turn = np.array([_along(90 + lean, 1), _along(lean, 1)])
    ends = np.array([[start, end] for _, start, end, _ in strokes]) @ turn
    low, high = ends.min((0, 1)) - 0.25, ends.max((0, 1)) + 0.25
    # The figure's extent sets its scale, whatever its label.
    scale = size * rng.uniform(0.75, 0.98) / (high - low).max()
    ends = (ends - low) * scale + rng.random(2) * (size - (high - low) * scale)
    image = Image.new("L", (size, size))
    pen = ImageDraw.Draw(image)
    for (part, _, _, radius), (start, end) in zip(strokes, ends, strict=True):
        pen.line([*start, *end], part, max(1, round(2 * radius * scale)))
        for point in start, end:
            pen.ellipse([*(point - radius * scale), *(point + radius * scale)], part)
    return np.asarray(image)


def picture(parts, rng):
    """The map with skin, clothes, a backdrop and some grain."""
    skin = np.array([1, 0.78, 0.62]) * rng.uniform(110, 240)
    backdrop, (shirt, trousers) = rng.uniform(170, 255, 3), rng.uniform(0, 140, (2, 3))
    palette = np.array([backdrop, skin, shirt, shirt, skin, trousers, 0.7 * trousers])
    return (palette[parts] + rng.normal(0, 4, (*parts.shape, 3))).clip(0, 255).astype(np.uint8)


def write(folder, count, poses, size=224, pictures=False, seed=0):
    """Half the figures have one defect. Returns the file of labels, whose groups are the poses."""
    rng, rows = np.random.default_rng(seed), []
    folder.mkdir(parents=True, exist_ok=True)
    for number in range(count):
        defect = None if number % 2 else DEFECTS[rng.integers(4)]
        group = poses[number // 2 % len(poses)]
        parts = part_map(group, defect, rng, size)
        Image.fromarray(picture(parts, rng) if pictures else parts).save(
            folder / f"{number:05}.png"
        )
        rows.append([f"{number:05}.png", int(not defect), f"pose {group}", defect or ""])
    with (folder / "labels.csv").open("w", newline="") as file:
        csv.writer(file).writerows([["image", "label", "group", "defect"], *rows])
    return folder / "labels.csv"
