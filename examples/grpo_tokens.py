"""Trains a tiny text-to-image model on CIGE with TRL's GRPOTrainer, on a CPU and offline.

    pip install '.[demo]' trl
    python examples/grpo_tokens.py

The model writes a picture as 4x4 colour tokens, with a separator after each row. Supervised steps
on random crops teach it that format, and each subject's colours. GRPO then rewards it for pictures
like the whole photo of the subject, which it has never been shown.
"""

import argparse
import tempfile

import huggingface_hub
import skimage.data
import torch
from datasets import Dataset
from tokenizers import Tokenizer
from tokenizers.models import WordLevel
from tokenizers.pre_tokenizers import WhitespaceSplit
from torch import Tensor
from torch.nn import functional as F
from transformers import GPT2Config, GPT2LMHeadModel, PreTrainedTokenizerFast
from trl import GRPOConfig, GRPOTrainer

import cige_fast as cige
from cige_fast.integrations import trainers
from cige_fast.tokenizers import FunctionTokenizer

SUBJECTS = ["astronaut", "cat", "coffee", "rocket"]  # photos in scikit-image, and the prompts
SIDE = 4  # of a grid
LEVELS = 6  # of each of red, green and blue
CODES = LEVELS**3
VOCABULARY = ["<pad>", "<end>", "<row>", *SUBJECTS, *(f"<{code}>" for code in range(CODES))]
END_ID = VOCABULARY.index("<end>")
ROW_END_ID = VOCABULARY.index("<row>")
FIRST_ID = VOCABULARY.index("<0>")
CROPS = 64  # of each photo
REPORTS = 15  # how often the trainer logs the means of its last steps


def colour_codes(images: Tensor) -> Tensor:
    """Stands for a real model's VQ encoder: [B, 3, H, W] images -> [B, SIDE, SIDE] codes."""
    levels = (F.adaptive_avg_pool2d(images, SIDE) * (LEVELS - 1)).round().long()
    red, green, blue = levels.unbind(1)
    return (red * LEVELS + green) * LEVELS + blue


def random_crops(photo: Tensor) -> Tensor:
    """CROPS views of an [H, W, 3] photo, each half as high and as wide."""
    height, width = (side // 2 for side in photo.shape[:2])
    tops = torch.randint(photo.shape[0] - height, (CROPS,))
    lefts = torch.randint(photo.shape[1] - width, (CROPS,))
    corners = zip(tops, lefts, strict=True)
    return torch.stack([photo[top : top + height, left : left + width] for top, left in corners])


def as_text(subject: str, grids: Tensor) -> Tensor:
    """[B, SIDE, SIDE] codes as [B, length] ids: the prompt, the rows, and the end."""
    rows = F.pad(grids + FIRST_ID, (0, 1), value=ROW_END_ID).flatten(1)
    prompted = F.pad(rows, (1, 0), value=VOCABULARY.index(subject))
    return F.pad(prompted, (0, 1), value=END_ID)


def supervised_model(texts: Tensor, steps: int) -> GPT2LMHeadModel:
    """A small language model, trained to continue [N, length] ids."""
    config = GPT2Config(
        vocab_size=len(VOCABULARY),
        n_positions=32,
        n_embd=64,
        n_layer=2,
        n_head=2,
        bos_token_id=None,
        eos_token_id=END_ID,
    )
    model = GPT2LMHeadModel(config)
    optimiser = torch.optim.AdamW(model.parameters(), lr=3e-3)
    for _ in range(steps):
        batch = texts[torch.randint(len(texts), (16,))]
        logits = model(batch, attention_mask=torch.ones_like(batch)).logits
        F.cross_entropy(logits[:, :-1].flatten(0, 1), batch[:, 1:].flatten()).backward()
        optimiser.step()
        optimiser.zero_grad()
    return model


def text_tokenizer() -> PreTrainedTokenizerFast:
    """What TRL turns prompts into ids with."""
    words = Tokenizer(WordLevel({word: number for number, word in enumerate(VOCABULARY)}, "<pad>"))
    words.pre_tokenizer = WhitespaceSplit()
    return PreTrainedTokenizerFast(
        tokenizer_object=words, pad_token="<pad>", eos_token="<end>", padding_side="left"
    )


def train(supervised_steps: int, grpo_steps: int, seed: int) -> list[dict[str, float]]:
    """Trains a model, and returns what the trainer logged."""
    huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY = True  # TRL would report the run
    torch.manual_seed(seed)
    photos = {name: torch.from_numpy(getattr(skimage.data, name)()[::8, ::8]) for name in SUBJECTS}
    tokenizer = FunctionTokenizer(colour_codes, size=32, codebook_size=CODES, name="colours")
    crops = {name: tokenizer(random_crops(photo)) for name, photo in photos.items()}
    texts = torch.cat([as_text(name, grids) for name, grids in crops.items()])

    # This is all that CIGE adds to a GRPO script.
    index = cige.Index.build(crops.values(), tokenizer=tokenizer)
    bank = cige.Bank.build(photos, tokenizer)
    reward = trainers.trl_tokens(
        bank, index, first_id=FIRST_ID, end_id=END_ID, row_end_id=ROW_END_ID
    )

    with tempfile.TemporaryDirectory() as folder:
        config = GRPOConfig(
            output_dir=folder,
            max_steps=grpo_steps,
            per_device_train_batch_size=8 * len(SUBJECTS),
            num_generations=8,
            max_completion_length=texts.shape[1] - 1,
            learning_rate=5e-4,
            disable_dropout=True,
            use_cpu=True,
            bf16=False,
            seed=seed,
            logging_steps=max(1, grpo_steps // REPORTS),
            save_strategy="no",
            report_to="none",
        )
        trainer = GRPOTrainer(
            model=supervised_model(texts, supervised_steps),
            reward_funcs=reward,
            args=config,
            train_dataset=Dataset.from_dict({"prompt": SUBJECTS}),
            processing_class=text_tokenizer(),
        )
        trainer.train()
    return [entry for entry in trainer.state.log_history if "reward" in entry]


def main() -> None:
    """Trains, and prints how the reward went."""
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--supervised-steps", type=int, default=100, help="steps before GRPO")
    parser.add_argument("--grpo-steps", type=int, default=150, help="steps of GRPO")
    parser.add_argument("--seed", type=int, default=0, help="seeds the crops and the training")
    args = parser.parse_args()
    log = train(args.supervised_steps, args.grpo_steps, args.seed)
    print("step  reward  valid grids")
    for entry in log:
        print(f"{entry['step']:4}  {entry['reward']:6.2f}  {entry['cige/valid']:11.0%}")


if __name__ == "__main__":
    main()
