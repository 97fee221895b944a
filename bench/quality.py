"""How steady a tokenizer's tokens are on photos that it was not trained on."""

import argparse
import json

import numpy as np

from bench import workloads
from cige_fast.data import damage
from cige_fast.data.sources import list_images

LEVELS = {
    "noise": (damage.noise, (0.25, 0.5, 0.75)),
    "blur": (damage.blur, (1, 2, 4)),
    "salt and pepper": (damage.salt_and_pepper, (0.1, 0.2, 0.3)),
}


def measure(tokenizer: str, folder: str) -> dict[str, object]:
    """The mean scores of damaged copies under tf="count", and what bf16 changes."""
    reward = workloads.paper_reward(tokenizer)
    rough = workloads.paper_reward(tokenizer, precision="bf16")
    photos = workloads.photos(folder, len(list_images(folder)))
    tokens = reward.tokenize(photos)

    def scores(copies: np.ndarray) -> np.ndarray:
        return reward(copies, tokens).numpy().astype(float)

    results: dict[str, object] = {
        "signature": reward.signature,
        "photos": len(photos),
        "codes in use": len(tokens.unique()) / reward.tokenizer.codebook_size,
        "JPEG 90": scores(damage.jpeg(photos, 90)).mean(),
        "shift 1 px": scores(damage.shift(photos, 1)).mean(),
        "unrelated": scores(np.roll(photos, 1, 0)).mean(),
    }
    for name, (apply, levels) in LEVELS.items():
        steps = np.stack([scores(photos), *(scores(apply(photos, level)) for level in levels)])
        results[name] = {
            "means": steps[1:].mean(1).tolist(),
            "steps that fall": (steps[1:] < steps[:-1]).mean(),
        }
    blurred = damage.blur(photos, 2)
    change = rough(blurred, photos).numpy() - scores(blurred)
    results["bf16"] = {
        "tokens changed": float((rough.tokenize(photos) != tokens).double().mean()),
        "mean change": change.mean(),
        "mean absolute change": np.abs(change).mean(),
        "largest change": np.abs(change).max(),
    }
    return results


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--photos", metavar="FOLDER", required=True, help="the photos to measure on"
    )
    parser.add_argument(
        "--tokenizer", default="vqvae", help="a name or a folder; default: %(default)s"
    )
    args = parser.parse_args()
    print(json.dumps(measure(args.tokenizer, args.photos), indent=1))
