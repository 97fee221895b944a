"""Folders of images and manifests, for the commands to read."""

import csv
from pathlib import Path

from PIL import Image


def write_images(folder, images):
    """`images` maps each file's name to its pixels."""
    Path(folder).mkdir(parents=True, exist_ok=True)
    for name, pixels in images.items():
        Image.fromarray(pixels).save(Path(folder, name))


def write_manifest(path, header, rows):
    with open(path, "w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([header, *rows])
