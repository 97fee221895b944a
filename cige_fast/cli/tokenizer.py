"""`cige tokenizer`."""

import argparse
import functools

from cige_fast.base import storage
from cige_fast.cli.common import make_settings
from cige_fast.cli.printing import remark
from cige_fast.data.batches import in_batches
from cige_fast.data.sources import read_source
from cige_fast.index.table import Index, check_corpus
from cige_fast.models.pyramid import load_pyramid
from cige_fast.tokenizers import load_tokenizer
from cige_fast.tokenizers.protocol import INDEX_FILE
from cige_fast.training import kmeans, vqvae
from cige_fast.training.perceptual import distillation, finishing, views
from cige_fast.training.perceptual.student import Student
from cige_fast.training.photos import read_photos
from cige_fast.training.recipes import DistillationRecipe, TokenizerRecipe

STUDENT_FILE = "student.safetensors"


def run_distil(args: argparse.Namespace) -> None:
    """Makes a perceptual tokenizer and its index."""
    recipe = make_settings(DistillationRecipe, args)
    sources = [read_source(source, image=args.image_field) for source in args.sources]
    images = [item for source in sources for item in source.items]
    with storage.new_folder(args.output) as folder:
        photos = [views.shrunk(photo) for photo in read_photos(images)]
        if args.student:
            student = Student.load(args.student)
        else:
            teacher = load_pyramid(recipe.teacher, args.device)
            student = distillation.distil(photos, teacher, recipe, args.device)
        student.save(folder / STUDENT_FILE)
        tokenizer = finishing.finish(student, photos, recipe, args.device)
        tokenizer.save(folder)
        finishing.index_of_views(tokenizer, photos, recipe, args.device).save(folder / INDEX_FILE)
    remark(f"wrote {args.output}: tokenizer {tokenizer.hash[:12]}")


def run_train(args: argparse.Namespace) -> None:
    """Makes a VQ-VAE tokenizer and its index."""
    recipe = make_settings(TokenizerRecipe, args)
    images = read_source(args.source, image=args.image_field).items
    with storage.new_folder(args.output) as folder:
        photos = [vqvae.at_each_scale(photo) for photo in read_photos(images)]
        tokenizer = vqvae.train(photos, recipe, args.device)
        tokenizer.save(folder)
        vqvae.index_of_views(photos, tokenizer, recipe.seed).save(folder / INDEX_FILE)
    remark(f"wrote {args.output}: tokenizer {tokenizer.hash[:12]}")


def run_fit(args: argparse.Namespace) -> None:
    """Makes a semantic tokenizer and its index."""
    images = read_source(args.source, image=args.image_field).items
    check_corpus(len(images))
    with storage.new_folder(args.output) as folder:
        kmeans.fit(
            images, args.backbone, folder, args.codebook_size, args.size, args.seed, args.device
        )
        tokenizer = load_tokenizer(folder)
        batches = in_batches(functools.partial(tokenizer, device=args.device), images, "indexing")
        Index.build(batches, 2, tokenizer).save(folder / INDEX_FILE)
    remark(f"wrote {args.output}: tokenizer {tokenizer.hash[:12]}")
