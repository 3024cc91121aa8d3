"""What qat.py trains on: texts that the model writes itself, set in model-written tasks, and its answers to those."""

import random
import re

from quality import CALIBRATION

LANGUAGES = "German", "French", "Romanian"
# For each kind of text: its share, its least and most tokens, what asks for one, and the tasks that it is set in.
KINDS = {
    "sentence": (
        0.5,
        (10, 32),
        ["Write a sentence with these words: {}, {}, {}", "Write a sentence from a story about {} and {}."],
        [f"translate English to {language}: {{}}" for language in LANGUAGES] * 3
        + ["Paraphrase: {}", "Write the next sentence. {}"],
    ),
    "passage": (
        0.25,
        (48, 72),
        ["Write a news article about {} and {}.", "Write a paragraph about {}, {} and {}."],
        [
            *("summarize: {}", "Summarize this article: {}", "{} What is a good title for this?"),
            *("Write a title: {}", "Generate a question about this text: {}", "{} What happens next?"),
        ],
    ),
    "question": (
        0.25,
        (8, 32),
        [
            *("Write a science question about {}.", "Ask a why or how question about {} and {}."),
            *("Write a math word problem about {}.", "Generate a question about {} and {}."),
        ],
        [
            *("{} Let's think step by step.", "Answer the following question by reasoning step by step. {}"),
            *("{} Give the rationale before answering.", "Explain: {}", "Answer in detail: {}"),
        ],
    ),
}
ANSWER_TOKENS = 48


def training_pairs(writer, tokenizer, count):
    """Source ids and answer ids. `writer` is a Pentode model."""
    draw, prompts = random.Random(0), []
    pieces = tokenizer.convert_ids_to_tokens(range(len(tokenizer)))
    words = [piece[1:] for piece in pieces[:20_000] if re.fullmatch("\N{LOWER ONE EIGHTH BLOCK}[a-z]{4,}", piece)]
    for share, (least, most), requests, tasks in KINDS.values():
        # Each text is set in two tasks.
        asked = [draw.choice(requests).format(*draw.sample(words, 3)) for _ in range(round(count * share / 2))]
        texts = writer.generate(asked, min_new_tokens=least, max_new_tokens=most, do_sample=True, seed=0)
        prompts += [task.format(_tidied(text.text)) for text in texts for task in draw.sample(tasks, 2)]
    answers = writer.generate(prompts, max_new_tokens=ANSWER_TOKENS, do_sample=True, temperature=0.7, seed=0)
    return [(tokenizer.encode(prompt), answer.ids) for prompt, answer in zip(prompts, answers, strict=True)]


def validation_prompts():
    """For choosing settings. Half of the calibration prompts are used as they are, and the rest as texts for tasks."""
    lines = CALIBRATION.read_text("utf-8").splitlines()
    tasks = [*(f"translate English to {language}: " for language in LANGUAGES), "summarize: ", "Think step by step. "]
    return lines[::2] + [tasks[i % len(tasks)] + line.split(": ", 1)[-1] for i, line in enumerate(lines[1::2])]


def _tidied(text):
    """With a capital, and without a sentence that the limit cut short."""
    text = re.sub(r"(?<=\w[.?!]) [^.?!]*$", "", text.replace(" .", "."))
    return text[:1].upper() + text[1:]
