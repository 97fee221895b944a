"""Whether a tokenizer scores different photos of one subject above photos of different ones.

A photo's subject is the class of its largest box in a COCO-format annotation file.
"""

import argparse
import json
from pathlib import Path

import torch

from bench import workloads


def measure(tokenizer: str, folder: Path, annotations: Path) -> dict[str, object]:
    """The scores of all pairs of photos under tf="count", by whether they share a subject."""
    coco = json.loads(annotations.read_text())
    boxes = sorted(coco["annotations"], key=lambda box: box["bbox"][2] * box["bbox"][3])
    subjects = {box["image_id"]: box["category_id"] for box in boxes}
    photos = [photo for photo in coco["images"] if photo["id"] in subjects]
    paths = [folder / photo["file_name"] for photo in photos]
    reward = workloads.paper_reward(tokenizer)
    labels = torch.tensor([subjects[photo["id"]] for photo in photos])
    first, second = torch.triu_indices(len(photos), len(photos), 1)
    scores = reward.matrix(paths, paths)[first, second]
    has_one_subject = labels[first] == labels[second]
    same = scores[has_one_subject]
    other = scores[~has_one_subject]
    return {
        "signature": reward.signature,
        "photos": len(photos),
        "pairs with one subject": len(same),
        "mean, one subject": same.mean().item(),
        "mean, different subjects": other.mean().item(),
        "zero, one subject": (same == 0).double().mean().item(),
        "AUC": ((same[:, None] - other).sign().mean().item() + 1) / 2,
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--photos", metavar="FOLDER", type=Path, required=True, help="the photos to compare"
    )
    parser.add_argument(
        "--annotations",
        metavar="FILE",
        type=Path,
        required=True,
        help="their boxes, in COCO's format",
    )
    parser.add_argument(
        "--tokenizer", default="vqvae", help="a name or a folder; default: %(default)s"
    )
    args = parser.parse_args()
    print(json.dumps(measure(args.tokenizer, args.photos, args.annotations), indent=1))
