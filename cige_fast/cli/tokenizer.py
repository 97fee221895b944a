"""`cige tokenizer`."""

import argparse
import functools
import sys

from cige_fast.base import storage
from cige_fast.cli.common import make_settings
from cige_fast.data.batches import in_batches
from cige_fast.data.sources import list_images
from cige_fast.index.table import Index, check_corpus
from cige_fast.tokenizers import load_tokenizer
from cige_fast.tokenizers.protocol import INDEX_FILE
from cige_fast.training import kmeans
from cige_fast.training.recipes import TokenizerRecipe
from cige_fast.training.vqvae import index_of_views, load_photos, train


def run_train(args: argparse.Namespace) -> None:
    recipe = make_settings(TokenizerRecipe, args)
    images = list_images(args.source)
    with storage.new_folder(args.output) as folder:
        photos = load_photos(images)
        tokenizer = train(photos, recipe, args.device)
        tokenizer.save(folder)
        index_of_views(photos, tokenizer, recipe.seed).save(folder / INDEX_FILE)
    print(f"wrote {args.output}: tokenizer {tokenizer.hash[:12]}", file=sys.stderr)


def run_fit(args: argparse.Namespace) -> None:
    images = list_images(args.source)
    check_corpus(len(images))
    with storage.new_folder(args.output) as folder:
        kmeans.fit(
            images, args.backbone, folder, args.codebook_size, args.size, args.seed, args.device
        )
        tokenizer = load_tokenizer(folder)
        batches = in_batches(functools.partial(tokenizer, device=args.device), images, "image")
        Index.build(batches, 2, tokenizer).save(folder / INDEX_FILE)
    print(f"wrote {args.output}: tokenizer {tokenizer.hash[:12]}", file=sys.stderr)
