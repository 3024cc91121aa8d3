"""The manual's examples, and a folder in which they run as they are written."""

import re
import shutil
import string
from pathlib import Path

from support.checkpoints import random_t5
from support.family_tokenizers import write_checkpoint

ROOT = Path(__file__).parents[2]
PAGES = ["README.md", *sorted(f"docs/{page.name}" for page in (ROOT / "docs").glob("*.md"))]
HUB_IDS = "google/flan-t5-base", "google/flan-t5-small"

# Each one's kind, and any more arguments of `write_checkpoint`.
OTHER_FAMILIES = {
    "facebook/bart-large-cnn": ("bart", {}),
    "facebook/nllb-200-distilled-600M": ("nllb", {}),
    "facebook/bart-large-mnli": ("bart", {"head": "ForSequenceClassification", "id2label": {0: "no", 1: "entailment"}}),
}


def blocks(page, language):
    """A page's `python` is a whole program, its `py` is a fragment, and its `sh` is commands."""
    return re.findall(rf"^ *```{language}\n(.*?)^ *```", (ROOT / page).read_text("utf-8"), re.DOTALL | re.MULTILINE)


def add_tiny_models(folder):
    """Under the hub ids that the manual uses, since a folder of such a name comes before the hub."""
    import transformers

    first, *others = (folder / name for name in HUB_IDS)
    pieces = ["<pad>", "</s>", "<unk>", "\N{LOWER ONE EIGHTH BLOCK}", *string.printable.strip(), "▁true", "▁false"]
    transformers.T5Tokenizer(vocab=[(piece, -1.0) for piece in pieces], extra_ids=0).save_pretrained(first)
    random_t5(first, vocab_size=len(pieces), num_layers=1)
    for other in others:
        shutil.copytree(first, other)


def add_other_families(folder, words):
    """Those that are among a command's words."""
    for name in OTHER_FAMILIES.keys() & words:
        if not (own := folder / name).exists():
            kind, arguments = OTHER_FAMILIES[name]
            write_checkpoint(own, kind, **arguments)
