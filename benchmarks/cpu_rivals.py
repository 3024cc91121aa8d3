"""The CPU's rivals. Each is a function from a workload to something to time: greedy, with the end token forbidden."""

import subprocess
import venv

import numpy as np
from workloads import END_TOKEN, MODEL

_GRAPHS = ("encoder", "decoder", "decoder_with_past")


def _padded(work):
    ids = np.zeros((len(work.sources), max(map(len, work.sources))), np.int64)
    for row, source in zip(ids, work.sources, strict=True):
        row[: len(source)] = source
    return ids, (ids > 0).astype(np.int64)


def _export_onnx(folder):
    """The exporter needs transformers 4, so it gets an environment of its own."""
    import torch

    tools = folder / "exporter"
    venv.create(tools, with_pip=True)
    packages = [f"torch=={torch.__version__.split('+')[0]}", "optimum-onnx", "onnxruntime", "sentencepiece"]
    subprocess.run([tools / "bin" / "pip", "install", "--quiet", *packages], check=True)
    task = ["--task", "text2text-generation-with-past", "--no-post-process"]
    subprocess.run([tools / "bin" / "optimum-cli", "export", "onnx", "--model", MODEL, *task, folder], check=True)


def onnx_runtime_int8(folder, threads):
    import onnxruntime
    from onnxruntime.quantization import QuantType, quantize_dynamic

    settings, sessions = onnxruntime.SessionOptions(), []
    settings.intra_op_num_threads = threads
    settings.add_session_config_entry("session.force_spinning_stop", "1")  # or idle graphs' pools steal the cores
    for graph in _GRAPHS:
        exported, quantized = folder / f"{graph}_model.onnx", folder / f"{graph}_model_int8.onnx"
        if not quantized.exists():
            if not exported.exists():
                _export_onnx(folder)
            quantize_dynamic(exported, quantized, per_channel=True, weight_type=QuantType.QInt8)
        sessions.append(onnxruntime.InferenceSession(quantized, settings, providers=["CPUExecutionProvider"]))
    encoder, first_step, later_steps = sessions
    reads = {session: [value.name for value in session.get_inputs()] for session in sessions}
    writes = {s: [value.name.replace("present", "past_key_values") for value in s.get_outputs()] for s in sessions}

    def runner(work):
        ids, mask = _padded(work)

        def run():
            (encoded,) = encoder.run(None, {"input_ids": ids, "attention_mask": mask})
            values = {"encoder_hidden_states": encoded, "encoder_attention_mask": mask}
            tokens = np.zeros((len(ids), 1), np.int64)
            for position in range(work.new_tokens):
                session = later_steps if position else first_step
                values |= {"input_ids": tokens, "cache_position": np.array([position])}
                results = session.run(None, {name: values[name] for name in reads[session]})
                values |= dict(zip(writes[session], results, strict=True))
                values["logits"][..., END_TOKEN] = -np.inf
                tokens = values["logits"].argmax(-1)

        return run

    return runner


def ctranslate2_translator(folder, threads):
    import ctranslate2

    if not (folder / "model.bin").exists():
        ctranslate2.converters.TransformersConverter(MODEL).convert(str(folder), quantization="int8", force=True)
    return ctranslate2.Translator(str(folder), intra_threads=threads)


def ctranslate2_int8(folder, threads):
    from transformers import AutoTokenizer

    translator, tokenizer = ctranslate2_translator(folder, threads), AutoTokenizer.from_pretrained(MODEL)

    def runner(work):
        sources = [tokenizer.convert_ids_to_tokens(ids) for ids in work.sources]
        length = max(work.new_tokens, 1)  # it has no call for the encoder alone
        limits = {"min_decoding_length": length, "max_decoding_length": length, "max_input_length": 0}
        return lambda: translator.translate_batch(sources, beam_size=1, **limits)

    return runner


def transformers_float32(folder, threads):
    import torch
    from transformers import T5ForConditionalGeneration

    model = T5ForConditionalGeneration.from_pretrained(MODEL, dtype=torch.float32)

    def runner(work):
        ids, mask = map(torch.from_numpy, _padded(work))
        if not work.new_tokens:
            return torch.inference_mode()(lambda: model.encoder(ids, mask))
        limits = {"min_new_tokens": work.new_tokens, "max_new_tokens": work.new_tokens}
        return lambda: model.generate(ids, attention_mask=mask, **limits)

    return runner


RIVALS = {
    "onnxruntime-int8": onnx_runtime_int8,
    "ctranslate2-int8": ctranslate2_int8,
    "transformers": transformers_float32,
}
