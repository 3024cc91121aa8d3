"""The sides of the CPU's comparison. Each has two methods:

- `runner(work)` gives something to time, which returns the encoder's output, or else each source's greedy ids with the
  end token forbidden;
- `logits(source, target)` is teacher-forced, as Pentode's is.

A rival's library is imported only when it is used.
"""

import json

import numpy as np
import torch
from conversions import ctranslate2_models, gguf_file, onnx_graphs
from stepper import Stepper
from workloads import MODEL, load_on_cpu, pentode_runner

from pentode.bench.rival import load_rival, rival_runner
from pentode.runtime.opening import open_checkpoint


class OnnxRuntime(Stepper):
    package = "onnxruntime"

    def __init__(self, folder, precision, threads):
        import onnxruntime

        settings = onnxruntime.SessionOptions()
        settings.intra_op_num_threads = threads
        settings.add_session_config_entry("session.force_spinning_stop", "1")  # or idle graphs' pools steal the cores
        self._encoder, *decoders = (
            onnxruntime.InferenceSession(path, settings, providers=["CPUExecutionProvider"])
            for path in onnx_graphs(folder, precision)
        )
        self._first_step, self._later_steps = (
            (
                session,
                [value.name for value in session.get_inputs()],
                [value.name.replace("present", "past_key_values") for value in session.get_outputs()],
            )
            for session in decoders
        )

    def encode(self, sources):
        ids = np.zeros((len(sources), max(map(len, sources))), np.int64)
        for row, source in zip(ids, sources, strict=True):
            row[: len(source)] = source
        mask = (ids > 0).astype(np.int64)
        (encoded,) = self._encoder.run(None, {"input_ids": ids, "attention_mask": mask})
        self._values = {"encoder_hidden_states": encoded, "encoder_attention_mask": mask}
        return encoded

    def step(self, tokens, position):
        session, reads, writes = self._later_steps if position else self._first_step
        self._values |= {"input_ids": tokens[:, None], "cache_position": np.array([position])}
        self._values |= zip(writes, session.run(None, {name: self._values[name] for name in reads}), strict=True)
        return self._values["logits"][:, 0]


class CTranslate2:
    package = "ctranslate2"

    def __init__(self, folder, precision, threads):
        import ctranslate2

        whole, encoder = ctranslate2_models(folder, precision)
        self._translator = ctranslate2.Translator(str(whole), intra_threads=threads)
        self._encoder = ctranslate2.Encoder(str(encoder), intra_threads=threads)
        # It reads and writes pieces. The model has more rows than the tokenizer has pieces, so the names are its own.
        self._pieces = json.loads((whole / "shared_vocabulary.json").read_text())
        self._ids = {piece: index for index, piece in enumerate(self._pieces)}

    def runner(self, work):
        if not work.new_tokens:
            return lambda: np.array(self._encoder.forward_batch(work.sources).last_hidden_state)
        sources = [self._spelt(source) for source in work.sources]
        limits = {"min_decoding_length": work.new_tokens, "max_decoding_length": work.new_tokens, "max_input_length": 0}

        def run():
            answers = self._translator.translate_batch(sources, beam_size=1, **limits)
            return [[self._ids[piece] for piece in answer.hypotheses[0]] for answer in answers]

        return run

    def logits(self, source, target):
        limits = {"min_decoding_length": 0, "max_decoding_length": len(target), "max_input_length": 0}
        (answer,) = self._translator.translate_batch(
            [self._spelt(source)], [self._spelt(target)], beam_size=1, return_logits_vocab=True, **limits
        )
        return torch.stack([torch.tensor(np.array(row)).flatten() for row in answer.logits[0]])

    def _spelt(self, ids):
        return [self._pieces[token] for token in ids]


class Transformers:
    package = "transformers"

    def __init__(self):
        self._model = load_rival(MODEL, True, torch.device("cpu"), torch.float32)
        self._config = open_checkpoint(MODEL)[0].config

    def runner(self, work):
        return rival_runner(self._model, work, self._config)

    @torch.no_grad()
    def logits(self, source, target):
        return self._model(torch.tensor([source]), labels=torch.tensor([target])).logits[0]


class Pentode:
    def __init__(self, source, quant=None):
        self._model = load_on_cpu(source, quant)
        self.logits = self._model.logits

    def runner(self, work):
        return pentode_runner(self._model, work)


def llama_cpp(folder, mix, threads):
    from llama_cpp_rival import LlamaCpp

    return LlamaCpp(gguf_file(folder, mix), threads)


# Each one's loader, which takes a folder, this precision and a number of threads.
RIVALS = {
    "onnxruntime-int8": (OnnxRuntime, "int8"),
    "ctranslate2-int8": (CTranslate2, "int8"),
    "llama.cpp-q4_0": (llama_cpp, "Q4_0"),
    "llama.cpp-q8_0": (llama_cpp, "Q8_0"),
    "onnxruntime-float32": (OnnxRuntime, "float32"),
    "ctranslate2-float32": (CTranslate2, "float32"),
    "transformers-float32": (lambda *_: Transformers(), "float32"),
}
