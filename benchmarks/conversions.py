"""The model in each rival's format, made by the rival's own tools and kept in a folder."""

import os
import subprocess
import sys
import tempfile
import venv
from contextlib import contextmanager
from importlib import metadata
from pathlib import Path

from workloads import MODEL

ONNX_GRAPHS = ("encoder", "decoder", "decoder_with_past")


@contextmanager
def _quiet_unless_it_fails():
    """The converters print thousands of lines, from C and from other processes too."""
    originals = {stream: os.dup(stream) for stream in (1, 2)}
    with tempfile.TemporaryFile() as log:
        try:
            for stream in originals:
                os.dup2(log.fileno(), stream)
            yield
            sys.stdout.flush()
            log.truncate(0)
        finally:
            for stream, original in originals.items():
                os.dup2(original, stream)
                os.close(original)
            log.seek(0)
            sys.stderr.buffer.write(log.read())


def made_once(path, write):
    """`write` makes a file or a folder at the path that it is given, which takes `path`'s place only when whole."""
    if not path.exists():
        print(f"Making {path}", flush=True)
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(".partial", dir=path.parent) as scratch, _quiet_unless_it_fails():
            write(Path(scratch, path.name))
            Path(scratch, path.name).rename(path)
    return path


def onnx_graphs(folder, precision):
    """The paths of ONNX_GRAPHS, in "float32" or "int8"."""

    def export(target):
        tools = target.with_name("exporter")  # it needs transformers 4, so it gets an environment of its own
        venv.create(tools, with_pip=True)
        torch = f"torch=={metadata.version('torch').split('+')[0]}"
        packages = [torch, "optimum-onnx==0.1.0", "onnxruntime", "sentencepiece"]
        subprocess.run([tools / "bin" / "pip", "install", "--quiet", *packages], check=True)
        task = ["--task", "text2text-generation-with-past", "--no-post-process"]
        subprocess.run([tools / "bin" / "optimum-cli", "export", "onnx", "--model", MODEL, *task, target], check=True)

    def quantize(target):
        from onnxruntime.quantization import QuantType, quantize_dynamic

        target.mkdir()
        for exported, name in zip(onnx_graphs(folder, "float32"), names, strict=True):
            quantize_dynamic(exported, target / name, per_channel=True, weight_type=QuantType.QInt8)

    write, suffix = {"float32": (export, ""), "int8": (quantize, "_int8")}[precision]
    names = [f"{graph}_model{suffix}.onnx" for graph in ONNX_GRAPHS]
    made = made_once(folder / f"onnxruntime-{precision}", write)
    return [made / name for name in names]


def ctranslate2_models(folder, precision):
    """The folders of the whole model and of its encoder, which a translator cannot run alone."""
    from ctranslate2.converters import TransformersConverter
    from ctranslate2.specs import TransformerEncoderModelSpec

    class EncoderConverter(TransformersConverter):
        def _load(self):
            whole = super()._load()
            encoder = TransformerEncoderModelSpec(whole.encoder)
            encoder.register_vocabulary(whole._vocabularies["source"][0])
            return encoder

    def convert(name, converter):
        return made_once(folder / name, lambda target: converter(MODEL).convert(str(target), quantization=precision))

    name = f"ctranslate2-{precision}"
    return convert(name, TransformersConverter), convert(f"{name}-encoder", EncoderConverter)


def ctranslate2_numbered(checkpoint, path, quantization=None):
    """A checkpoint without its tokenizer, if it has one. Token 7 is spelt "7"."""
    import ctranslate2
    import tokenizers
    import transformers

    class Converter(ctranslate2.converters.TransformersConverter):
        def load_tokenizer(self, *_, **__):
            config = transformers.AutoConfig.from_pretrained(checkpoint)
            names, pad, end = [*map(str, range(config.vocab_size))], config.pad_token_id, config.eos_token_id
            if config.model_type == "marian":  # whose converter drops the token of this name
                names[pad] = "<pad>"
            numbers = tokenizers.Tokenizer(tokenizers.models.WordLevel({x: i for i, x in enumerate(names)}, "3"))
            special = {"pad_token": names[pad], "bos_token": "0", "eos_token": names[end], "unk_token": "3"}
            return transformers.PreTrainedTokenizerFast(tokenizer_object=numbers, **special)

    return str(
        made_once(path, lambda target: Converter(str(checkpoint)).convert(str(target), quantization=quantization))
    )


def ctranslate2_translators(checkpoint, device, compute_types, **settings):
    """Of `ctranslate2_numbered`, one for each compute type."""
    import ctranslate2

    with tempfile.TemporaryDirectory() as scratch:
        converted = ctranslate2_numbered(checkpoint, Path(scratch, "model"))
        return {
            kind: ctranslate2.Translator(converted, device, compute_type=kind, **settings) for kind in compute_types
        }


def gguf_file(folder, mix):
    """`mix` is a name that llama-quantize takes, such as "Q4_0", or else the path of a file that is ready."""
    if mix.endswith(".gguf"):
        return Path(mix)

    def convert(target):
        from huggingface_hub import snapshot_download

        script = folder / "llama-cpp-python" / "vendor" / "llama.cpp" / "convert_hf_to_gguf.py"
        if not script.exists():
            raise SystemExit(f"{script} is missing: benchmarks/rivals fetches it")
        model = snapshot_download(MODEL, allow_patterns=["*.json", "model.safetensors", "spiece.model"])
        subprocess.run([sys.executable, script, model, "--outtype", "f16", "--outfile", target], check=True)

    def quantize(target):
        import llama_cpp

        settings = llama_cpp.llama_model_quantize_default_params()
        settings.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{mix}", None) or sys.exit(f"llama.cpp has no {mix}")
        if llama_cpp.llama_model_quantize(os.fsencode(gguf_file(folder, "F16")), os.fsencode(target), settings):
            raise SystemExit(f"llama.cpp cannot quantize to {mix}")

    return made_once(folder / "llama.cpp" / f"{mix}.gguf", convert if mix == "F16" else quantize)
