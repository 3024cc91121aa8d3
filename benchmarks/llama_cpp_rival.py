"""Pentode beside llama.cpp on a CPU, on the same GGUF files of a T5. Ratios are against llama.cpp.

llama.cpp must be built for this processor, which a ready-made package is not:

    CMAKE_ARGS="-DGGML_NATIVE=ON -DLLAVA_BUILD=OFF" pip install --no-binary llama-cpp-python llama-cpp-python==0.3.38

Run it on an idle machine: llama.cpp's threads meet after every operation, so other load slows it far more than Pentode.
"""

import argparse
import ctypes
import os
from contextlib import closing
from pathlib import Path

import llama_cpp
import numpy as np
import torch
from llama_cpp._logger import set_verbose
from workloads import END_TOKEN, WORKLOADS, Workload, pentode_runner, print_table, time_in_turns

import pentode
from pentode.backends.cpu import isa

LEAST_COSINE = 0.99  # both round their activations to 8 bits, each in its own way
LEAST_AGREEMENT = 0.75  # of top tokens, as the best two may be close
# The workloads' random ids get an answer that repeats a few tokens, which would prove little.
SENTENCE = "translate English to German: The old bridge was closed last spring, and the town now runs a free ferry."


class LlamaCpp:
    """One workload of one sequence, through the C API: llama.cpp's own tools cannot time a T5."""

    def __init__(self, path, work, threads):
        (source,), self._new_tokens = work.sources, work.new_tokens
        self._source = (llama_cpp.llama_token * len(source))(*source)
        self._wanted_rows = (ctypes.c_int8 * len(source))(*[1] * len(source))

        loading = llama_cpp.llama_model_default_params()
        loading.n_gpu_layers = 0
        loading.use_extra_bufts = True  # repacks the weights for its fastest kernels
        self._model = llama_cpp.llama_model_load_from_file(os.fsencode(path), loading)
        require(self._model, f"llama.cpp cannot load {path}")

        running = llama_cpp.llama_context_default_params()
        running.n_threads = running.n_threads_batch = threads
        running.n_ctx = running.n_batch = running.n_ubatch = max(len(source), work.new_tokens)
        running.flash_attn_type = llama_cpp.LLAMA_FLASH_ATTN_TYPE_DISABLED  # with it, a T5 aborts
        running.no_perf = True
        self._context = llama_cpp.llama_init_from_model(self._model, running)
        require(self._context, f"llama.cpp cannot make a context for {path}")

    def encode(self):
        """[length, width], as a view of llama.cpp's own buffer."""
        llama_cpp.llama_memory_clear(llama_cpp.llama_get_memory(self._context), False)
        batch = llama_cpp.llama_batch_get_one(self._source, len(self._source))
        batch.logits = self._wanted_rows
        require(llama_cpp.llama_encode(self._context, batch) == 0, "llama_encode failed")
        shape = len(self._source), llama_cpp.llama_model_n_embd(self._model)
        return np.ctypeslib.as_array(llama_cpp.llama_get_embeddings(self._context), shape)

    def run(self):
        """The greedy ids, with the end token forbidden."""
        self.encode()
        vocabulary = llama_cpp.llama_vocab_n_tokens(llama_cpp.llama_model_get_vocab(self._model))
        token = (llama_cpp.llama_token * 1)(llama_cpp.llama_model_decoder_start_token(self._model))
        batch, ids = llama_cpp.llama_batch_get_one(token, 1), []
        for _ in range(self._new_tokens):
            require(llama_cpp.llama_decode(self._context, batch) == 0, "llama_decode failed")
            logits = np.ctypeslib.as_array(llama_cpp.llama_get_logits(self._context), (vocabulary,))
            logits[END_TOKEN] = -np.inf
            token[0] = logits.argmax()
            ids.append(token[0])
        return ids

    def close(self):
        llama_cpp.llama_free(self._context)
        llama_cpp.llama_model_free(self._model)


def require(condition, complaint):
    if not condition:
        raise SystemExit(complaint)


def agreement(model, rival, work):
    """Stop unless the two do the same work, and say how near they are."""
    cosines = torch.cosine_similarity(model.encode(work.sources)[0], torch.from_numpy(rival.encode()), dim=-1)
    report = f"encoder cosine {cosines.mean():.5f} (least {cosines.min():.5f})"
    require(cosines.mean() >= LEAST_COSINE, f"the two disagree: {report}")
    if not work.new_tokens:
        return report
    theirs = rival.run()
    (ours,) = model.generate(work.sources, min_new_tokens=work.new_tokens, max_new_tokens=work.new_tokens)
    # After one near tie the two answers part for good, so each choice is also judged after llama.cpp's own tokens.
    logits = model.logits(work.sources[0], theirs)
    logits[:, END_TOKEN] = -torch.inf
    same = int((logits.argmax(-1) == torch.tensor(theirs)).sum())
    leading = int(np.equal(ours.ids, theirs).cumprod().sum())
    report += f"; the first {leading} tokens are equal, and {same} of {len(theirs)} when teacher-forced"
    require(same >= LEAST_AGREEMENT * len(theirs), f"the two disagree: {report}")
    return report


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("files", type=Path, nargs="+", metavar="GGUF")
    parser.add_argument("--workloads", nargs="+", choices=["A", "B"], default=["A", "B"])
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=7)
    arguments = parser.parse_args()
    is_passive = os.environ.get("OMP_WAIT_POLICY", "").lower() == "passive"
    require(not is_passive, "unset OMP_WAIT_POLICY: llama.cpp's threads would sleep at each of its many barriers")

    torch.set_num_threads(arguments.threads)
    set_verbose(False)
    llama_cpp.llama_backend_init()
    print(f"pentode: {isa.chosen().name}, {arguments.threads} threads, torch {torch.__version__}")
    print(f"llama-cpp-python {llama_cpp.__version__}: {llama_cpp.llama_print_system_info().decode()}")
    for path in arguments.files:
        model = pentode.load(path, device="cpu")
        sentence = Workload([model.tokenize(SENTENCE)], new_tokens=16)
        with closing(LlamaCpp(path, sentence, arguments.threads)) as rival:
            print(f"\n{path.name}, a sentence: {agreement(model, rival, sentence)}")
        for name in arguments.workloads:
            work = WORKLOADS[name]
            with closing(LlamaCpp(path, work, arguments.threads)) as rival:
                title = f"{path.name}, workload {name}: {agreement(model, rival, work)}"
                runners = {"llama.cpp": rival.run, "pentode": pentode_runner(model, work)}
                # The rest lets the threads stop spinning before the next runner is timed.
                print_table(title, time_in_turns(runners, arguments.rounds, rest=0.3), "llama.cpp")


if __name__ == "__main__":
    main()
