"""llama.cpp through its C API, since its own tools cannot time a T5. `rivals` builds it for the processor.

Time it on an idle machine: its threads meet after every operation, so other load slows it far more than the others.
"""

import os
import weakref

import llama_cpp
import numpy as np
from llama_cpp._logger import set_verbose
from stepper import Stepper

set_verbose(False)


class LlamaCpp(Stepper):
    package = "llama-cpp-python"

    def __init__(self, path, threads):
        is_passive = os.environ.get("OMP_WAIT_POLICY", "").lower() == "passive"
        _require(not is_passive, "unset OMP_WAIT_POLICY: llama.cpp's threads would sleep at each of its many barriers")
        llama_cpp.llama_backend_init()
        loading = llama_cpp.llama_model_default_params()
        loading.n_gpu_layers = 0
        loading.use_extra_bufts = True  # repacks the weights for its fastest kernels
        self._model = llama_cpp.llama_model_load_from_file(os.fsencode(path), loading)
        _require(self._model, f"llama.cpp cannot load {path}")
        weakref.finalize(self, llama_cpp.llama_model_free, self._model)
        self._vocabulary = llama_cpp.llama_vocab_n_tokens(llama_cpp.llama_model_get_vocab(self._model))
        self._threads, self._close = threads, lambda: None

    def runner(self, work):
        """It ends the use of any earlier runner."""
        self._open(len(work.sources), max(sum(map(len, work.sources)), len(work.sources) * work.new_tokens))
        return super().runner(work)

    def logits(self, source, target):
        self._open(1, max(len(source), len(target)))
        return super().logits(source, target)

    def encode(self, sources):
        llama_cpp.llama_memory_clear(llama_cpp.llama_get_memory(self._context), False)
        self._fill([(token, place, row) for row, source in enumerate(sources) for place, token in enumerate(source)])
        _require(llama_cpp.llama_encode(self._context, self._batch) == 0, "llama_encode failed")
        shape = 1, self._batch.n_tokens, llama_cpp.llama_model_n_embd(self._model)  # the sources lie end to end
        return np.ctypeslib.as_array(llama_cpp.llama_get_embeddings(self._context), shape)

    def step(self, tokens, position):
        self._fill([(token, position, row) for row, token in enumerate(tokens.tolist())])
        _require(llama_cpp.llama_decode(self._context, self._batch) == 0, "llama_decode failed")
        return np.ctypeslib.as_array(llama_cpp.llama_get_logits(self._context), (len(tokens), self._vocabulary))

    def _open(self, sequences, tokens):
        """A context that is no larger than the work needs."""
        self._close()
        running = llama_cpp.llama_context_default_params()
        running.n_threads = running.n_threads_batch = self._threads
        running.n_ctx = running.n_batch = running.n_ubatch = tokens
        running.n_seq_max, running.kv_unified = sequences, True  # its cross-attention takes no other kind of batch
        running.flash_attn_type = llama_cpp.LLAMA_FLASH_ATTN_TYPE_DISABLED  # with it, a T5 aborts
        running.no_perf = True
        self._context = llama_cpp.llama_init_from_model(self._model, running)
        _require(self._context, "llama.cpp cannot make a context")
        self._batch = llama_cpp.llama_batch_init(tokens, 0, 1)
        self._close = weakref.finalize(self, _free, self._context, self._batch)

    def _fill(self, entries):
        batch = self._batch
        batch.n_tokens = len(entries)
        for index, (token, position, sequence) in enumerate(entries):
            batch.token[index], batch.pos[index], batch.seq_id[index][0] = token, position, sequence
            batch.n_seq_id[index] = batch.logits[index] = 1


def _free(context, batch):
    llama_cpp.llama_free(context)
    llama_cpp.llama_batch_free(batch)


def _require(condition, complaint):
    if not condition:
        raise SystemExit(complaint)
