"""`rank` and `classify` beside `encode`, and what decoding controls add to a step.

The model is flan-t5-base in q8_0, or on a GPU random weights in its shapes.
"""

import argparse
import random
import re
import tempfile
from functools import partial
from pathlib import Path

import torch
from workloads import MODEL, print_table, time_in_turns

import pentode
from pentode.runtime.generation import Generator
from pentode.runtime.inputs import rows_of
from pentode.runtime.options import RANK_LABELS, RANK_TEMPLATE

INPUTS, TOKENS, STEPS, CHOICE_TOKENS = 100, 256, 64, 16
FIRST = {"first": {"max_new_tokens": 1}}
QUERY = "what is the capital of France"
LABELS = ["sports", "politics", "business", "science", "health", "travel"]
LABELS += ["world news", "arts and culture", "video games", "personal finance"]


def plain_words(model):
    """Each is one token."""
    words = set(re.findall("[a-z]+", (Path(__file__).parent / "calibration.txt").read_text()))
    return sorted(word for word in words if len(model.tokenize(word)) == 2)


def scoring(model, words, rounds, translator):
    draw, room = random.Random(0), TOKENS - len(model.tokenize(RANK_TEMPLATE.format(query=QUERY, document="")))
    documents = [" ".join(draw.choices(words, k=room)) for _ in range(INPUTS)]
    prompts = [RANK_TEMPLATE.format(query=QUERY, document=document) for document in documents]
    ids = [*map(model.tokenize, prompts)]
    assert {len(own) for own in ids} == {TOKENS}
    runners = {
        "encode": lambda: model.encode(prompts),
        "rank": lambda: model.rank(QUERY, documents),
        "classify, 10 labels": lambda: model.classify(prompts, LABELS).cpu(),
    }
    if model.device.type == "cuda":  # where tokenizing is a large part of each
        runners["encode, from ids"] = lambda: model.encode(ids)
        runners["classify, from ids"] = lambda: model.classify(ids, LABELS).cpu()
    if translator:
        # One target, though a score needs both labels': CTranslate2 would encode each input again for the second.
        sources, (true, _) = [[*map(str, own)] for own in ids], model.tokenize(RANK_LABELS[0])
        rival = partial(translator.score_batch, sources, [[str(true)]] * INPUTS)
        runners |= {f"CTranslate2 int8, by {size}": partial(rival, max_batch_size=size) for size in (4, 16)}
        theirs = torch.tensor([x.log_probs[0] for x in translator.score_batch(sources[:8], [[str(true)]] * 8)])
        ours = torch.cat(model.score(ids[:8], [true]))
        print(f"CTranslate2's log-probabilities differ by {(theirs - ours).abs().mean():.2f}, of {ours.mean():.2f}")
    print_table(f"{INPUTS} inputs of {TOKENS} tokens", time_in_turns(runners, rounds), "encode")


def controls(model, words, rounds):
    draw = random.Random(0)

    def runs(count):
        return [[draw.randrange(3, 32000) for _ in range(draw.randint(1, 3))] for _ in range(count)]

    lengths = {"min_new_tokens": STEPS, "max_new_tokens": STEPS}
    transformers = {
        "eos_token_id": 1,
        "forced_bos_token_id": 37,
        "forced_eos_token_id": 1,
        "suppress_tokens": range(32000, 32100),
        "begin_suppress_tokens": [3],
        "bad_words_ids": runs(1000),
        "sequence_bias": [[ids, -1.0] for ids in runs(100)],
        "encoder_repetition_penalty": 1.2,
        "encoder_no_repeat_ngram_size": 3,
        "exponential_decay_length_penalty": (4, 1.01),
        "renormalize_logits": True,
    }
    cases = {
        "none": lengths,
        "transformers' controls": lengths | transformers,
        "stop": lengths | {"stop": ["\n\n", "Question:", "</answer>"]},
        "a function": lengths | {"prefix_allowed_tokens_fn": lambda index, ids: range(5, 105)},
    }
    choices = [" ".join(draw.choices(words, k=CHOICE_TOKENS - 1)) for _ in range(100_000)]
    short = {"none": dict.fromkeys(lengths, CHOICE_TOKENS), "100,000 choices": {"choices": choices}}
    searches = {"greedy": {}, "sampling": {"do_sample": True, "seed": 0}, "4 beams": {"num_beams": 4}}
    print("\nThe microseconds of each step after the first, and their ratio to those with no controls")
    batch = (100, 256) if model.device.type == "cuda" else (16, 32)  # the first would take a CPU hours
    for count, length, search in [(1, 32, "greedy"), (1, 32, "sampling"), (1, 32, "4 beams"), (*batch, "greedy")]:
        rows = rows_of([" ".join(draw.choices(words, k=length - 1)) for _ in range(count)], "input")
        more = {"min_p": lengths | {"min_p": 0.05}} if search == "sampling" else {}
        for own, tokens in ((cases | more, STEPS), (short, CHOICE_TOKENS)):
            runners = {name: engine_runner(model, rows, searches[search] | x) for name, x in (own | FIRST).items()}
            times = {name: median for name, (median, _, _) in time_in_turns(runners, 3 * rounds).items()}
            steps = {name: (times[name] - times["first"]) / (tokens - 1) for name in own}
            figures = (f"{name} {x * 1e6:.0f} ({x / steps['none']:.2f})" for name, x in steps.items())
            print(f"  {count} x {search}:", "; ".join(figures), flush=True)


def engine_runner(model, rows, options):
    """Without the reading of the options, which a call pays once."""
    generator = Generator(model._frontend, model._frontend.options(options))
    prompts = generator.prompts(rows, range(len(rows)), generator.prefixes(len(rows)))
    lengths = {len(answer.ids) for ((answer,),) in generator.run(prompts)}
    assert lengths == {options.get("max_new_tokens", CHOICE_TOKENS)}, lengths
    return partial(generator.run, prompts)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["scoring", "controls"])
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--tokenizer", default=MODEL)
    parser.add_argument("--rounds", type=int, default=3)
    arguments, translator = parser.parse_args(), None
    with tempfile.TemporaryDirectory() as folder:
        if arguments.device == "cuda":
            from gpu import random_flan_t5

            random_flan_t5(folder)
        elif "scoring" in arguments.parts:
            from conversions import ctranslate2_translators

            translator = ctranslate2_translators(MODEL, "cpu", ["int8"], intra_threads=torch.get_num_threads())["int8"]
        source = folder if arguments.device == "cuda" else MODEL
        model = pentode.load(source, device=arguments.device, quant="q8_0", tokenizer=arguments.tokenizer)
    words = plain_words(model)
    if "scoring" in arguments.parts:
        scoring(model, words, arguments.rounds, translator)
    if "controls" in arguments.parts:
        controls(model, words, arguments.rounds)


if __name__ == "__main__":
    main()
