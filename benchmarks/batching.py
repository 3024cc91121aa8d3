"""Many inputs of mixed length with natural endings: flan-t5-base in q8_0, beside a rival at its best batching.

On a CPU the rival is CTranslate2 in int8, and the run saves each row's lengths in the folder. On a GPU the rivals
are CTranslate2 and transformers in bfloat16, the weights are random, and every side writes those lengths.
"""

import argparse
import json
import random
import tempfile
import time
from functools import partial
from pathlib import Path

import torch
import transformers
from conversions import ctranslate2_models, ctranslate2_translators
from gpu import random_flan_t5, report
from workloads import MODEL, print_table, time_in_turns, workload

import pentode
from pentode.runtime.engine.request import Generate, Source
from pentode.runtime.quantize import prompts

MOST_TOKENS = 128


def texts(count):
    """Model-written: translations of one to three sentences, summaries of one to five passages, and questions."""
    draw = random.Random(0)

    def text():
        kind = draw.random()
        if kind < 0.55:
            language, sentences = draw.choice(["German", "French"]), draw.sample(prompts._SENTENCES, draw.randint(1, 3))
            return f"translate English to {language}: {' '.join(sentences)}"
        if kind < 0.85:
            return f"summarize: {' '.join(draw.sample(prompts._PASSAGES, draw.choice([1, 1, 2, 3, 5])))}"
        return f"{draw.choice(['Answer step by step.', 'Explain to a child:'])} {draw.choice(prompts._QUESTIONS)}"

    return [text() for _ in range(count)]


def quickest(runner, settings):
    """Of a rival's batchings, after a run to warm it."""
    runner(settings[0])
    seconds = {}
    for setting in settings:
        start = time.perf_counter()
        runner(setting)
        seconds[setting] = round(time.perf_counter() - start, 2)
    print(f"the rival's batchings, in seconds: {seconds}", flush=True)
    return min(seconds, key=seconds.get)


def on_cpu(options):
    import ctranslate2

    torch.set_num_threads(options.threads)
    model = pentode.load(MODEL, device="cpu", quant="q8_0")
    sources = [model.tokenize(text) for text in texts(options.rows)]
    pieces = list(map(transformers.AutoTokenizer.from_pretrained(MODEL).convert_ids_to_tokens, sources))
    whole, _ = ctranslate2_models(options.folder, "int8")
    translator = ctranslate2.Translator(str(whole), intra_threads=options.threads)
    lengths = {}

    def ours():
        # CTranslate2 too stops when it has as many ended answers as beams.
        answers = model.generate(sources, max_new_tokens=MOST_TOKENS, num_beams=options.beams, early_stopping=True)
        lengths["Pentode q8_0"] = [len(answer.ids) for answer in answers]

    def theirs(batching, rows=slice(None)):
        limits = {"max_decoding_length": MOST_TOKENS, "max_input_length": 0, "return_end_token": True}
        sizes = {"max_batch_size": batching[0], "batch_type": batching[1]}
        answers = translator.translate_batch(pieces[rows], beam_size=options.beams, **limits, **sizes)
        lengths["CTranslate2 int8"] = [len(answer.hypotheses[0]) for answer in answers]

    batchings = [(16, "examples"), (64, "examples"), (2048, "tokens"), (8192, "tokens")]
    best = quickest(lambda batching: theirs(batching, slice(options.rows // 8)), batchings)
    times = time_in_turns({"CTranslate2 int8": lambda: theirs(best), "Pentode q8_0": ours}, options.rounds, warms=False)
    print_table(f"{options.rows} rows, {options.beams} beams", times, "CTranslate2 int8")
    print(f"  tokens in: {sum(map(len, sources))}; out: { ({name: sum(own) for name, own in lengths.items()}) }")
    if options.beams == 1:
        (options.folder / "lengths.json").write_text(json.dumps([list(map(len, sources)), lengths["Pentode q8_0"]]))


class EndAfter(transformers.StoppingCriteria):
    def __init__(self, lengths, device):
        self._lengths = torch.tensor(lengths, device=device)

    def __call__(self, written, scores, **_):
        return written.shape[1] > self._lengths  # with the start token


def with_lengths(model, sources, lengths):
    """Have Pentode write so many tokens for each source, and return the lengths of its answers."""
    # `generate` has one limit for all rows, so this goes in just below it.
    frontend = model._frontend
    options = {
        length: frontend.options({"min_new_tokens": length, "max_new_tokens": length}) for length in set(lengths)
    }
    params = {length: frontend.controls.sampling_params(own, True) for length, own in options.items()}
    items = [Generate(Source(ids), params[length]) for ids, length in zip(sources, lengths, strict=True)]
    return [len(answer.ids) for (answer,) in frontend.run(items)]


def transformers_runner(model, sources, lengths):
    """It takes the rows in a batch. Sources of like length share one."""
    order = sorted(range(len(sources)), key=lambda row: len(sources[row]))

    def run(size):
        for rows in (order[first : first + size] for first in range(0, len(order), size)):
            ids = torch.nn.utils.rnn.pad_sequence([torch.tensor(sources[row]) for row in rows], True).to(model.device)
            ending = transformers.StoppingCriteriaList([EndAfter([lengths[row] for row in rows], model.device)])
            limits = {"min_new_tokens": MOST_TOKENS, "max_new_tokens": MOST_TOKENS, "stopping_criteria": ending}
            model.generate(ids, attention_mask=ids != 0, **limits).tolist()

    return run


def ctranslate2_runner(translator, sources, lengths, vocabulary):
    """It takes the rows in a batch. CTranslate2 sorts the sources itself, and drops a row from its batch as it ends.

    It has no limit for each row, and a callback would charge it a Python call for each token. So all of an answer but
    its last token is a forced prefix, which it decodes step by step as any other, and every token ends an answer.
    """
    pieces, endings = [list(map(str, source)) for source in sources], list(map(str, reversed(range(vocabulary))))
    prefixes = [endings[:1] * (length - 1) for length in lengths]  # it searches `endings` in order, at every step
    limits = {"min_decoding_length": 0, "max_decoding_length": MOST_TOKENS, "max_input_length": 0}

    def run(size):
        answers = translator.translate_batch(
            pieces, prefixes, beam_size=1, max_batch_size=size, end_token=endings, return_end_token=True, **limits
        )
        assert [len(answer.hypotheses[0]) for answer in answers] == lengths

    return run


def on_gpu(options):
    source_lengths, lengths = json.loads((options.folder / "lengths.json").read_text())
    sources = workload(source_lengths, 0).sources
    with tempfile.TemporaryDirectory() as folder:
        stock, model = random_flan_t5(folder), pentode.load(folder, quant="q8_0")
        (translator,) = ctranslate2_translators(folder, stock.device.type, ["bfloat16"]).values()

    def ours():
        assert with_lengths(model, sources, lengths) == lengths

    def at_its_best(runner, sizes):
        return partial(runner, quickest(runner, sizes))

    rivals = {
        "CTranslate2 bfloat16": at_its_best(
            ctranslate2_runner(translator, sources, lengths, stock.config.vocab_size), [2048, 1024, 512, 256]
        ),
        "transformers bf16": at_its_best(transformers_runner(stock, sources, lengths), [2048, 1024, 512]),
    }
    report(f"{len(sources)} rows", rivals, {"Pentode q8_0": ours}, options.rounds)


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="for the rival's model, and the lengths")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--rows", type=int, default=2000)
    parser.add_argument("--beams", type=int, default=1)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=1)
    options = parser.parse_args(arguments)
    (on_cpu if options.device == "cpu" else on_gpu)(options)


if __name__ == "__main__":
    main()
