"""Writes the small collection that the guides use, from four photos that scikit-image ships.

    truth/                          24 crops of 256 px, six of each photo
    nearest/, bicubic/, lanczos/    those crops, shrunk four times and enlarged in that way
    references.csv                  the crops of truth/, each with its photo's name as the prompt
    photos/SUBJECT/                 twelve other crops of each photo, to train on
    sharp.csv, blurry.csv           stand-ins for two text-to-image models: more crops, by prompt

A file that is already there is left as it is.
"""

import argparse
import random
from pathlib import Path

import skimage.data
from PIL import Image, ImageFilter

SUBJECTS = "astronaut", "cat", "coffee", "rocket"
SIDE = 256
ENLARGERS = {
    "nearest": Image.Resampling.NEAREST,
    "bicubic": Image.Resampling.BICUBIC,
    "lanczos": Image.Resampling.LANCZOS,
}


def crop(photo: Image.Image, rng: random.Random) -> Image.Image:
    """A square at a random place, with at least 60% of the photo's shorter side."""
    side = rng.uniform(0.6, 1) * min(photo.size)
    left = rng.uniform(0, photo.width - side)
    top = rng.uniform(0, photo.height - side)
    return photo.resize((SIDE, SIDE), box=(left, top, left + side, top + side))


def make_images() -> dict[str, Image.Image]:
    """Every image, by its path."""
    rng = random.Random(0)
    images = {}
    for subject in SUBJECTS:
        photo = Image.fromarray(getattr(skimage.data, subject)())
        for number in range(12):
            images[f"photos/{subject}/{number}.png"] = crop(photo, rng)
        for number in range(6):
            name = f"{subject}_{number}"
            truth = crop(photo, rng)
            images[f"truth/{name}.png"] = truth
            small = truth.resize((SIDE // 4, SIDE // 4))
            for folder, method in ENLARGERS.items():
                images[f"{folder}/{name}_x4.png"] = small.resize(truth.size, method)
            sample = crop(photo, rng)
            images[f"sharp/{name}.png"] = sample
            images[f"blurry/{name}.png"] = sample.filter(ImageFilter.GaussianBlur(3))
    return images


def manifest(paths: list[str]) -> str:
    """A CSV file that gives each image the prompt of its subject."""
    rows = [f"{path},a photo of the {Path(path).name.partition('_')[0]}" for path in paths]
    return "\n".join(["image,prompt", *rows]) + "\n"


def main(root: Path) -> None:
    """Writes whatever `root` lacks."""
    images = make_images()
    for path, image in images.items():
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        if not (root / path).exists():
            image.save(root / path, compress_level=1)
    for name, folder in {"references": "truth/", "sharp": "sharp/", "blurry": "blurry/"}.items():
        file = root / f"{name}.csv"
        if not file.exists():
            file.write_text(manifest([path for path in images if path.startswith(folder)]))
    print(f"{root} holds the guides' {len(images)} images")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", type=Path, help="where the images go")
    main(parser.parse_args().folder)
