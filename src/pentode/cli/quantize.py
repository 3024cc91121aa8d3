"""pentode quantize"""

import logging
import os
import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import pentode
from pentode.cli.options import Adapter, GenerationConfig, ModelName, Revision, TokenizerName, parsed_settings
from pentode.cli.tables import print_sections, scaled
from pentode.core.errors import ArgumentError

log = logging.getLogger("pentode")


def quantize(
    model: ModelName,
    output: Annotated[str, Argument(help="The .gguf file to write.")],
    quant: Annotated[str, Option(help="q8_0 or q4_0.")],
    calibrate: Annotated[
        str | None, Option(metavar="FILE", help="Round so as to lose least on this UTF-8 text: one prompt a line.")
    ] = None,
    source_lang: Annotated[
        str | None, Option(metavar="CODE", help="For a translation model: that text's language.")
    ] = None,
    target_lang: Annotated[
        str | None, Option(metavar="CODE", help="And the language to calibrate its answers in.")
    ] = None,
    evaluate: Annotated[bool, Option("--evaluate", help="Then load both models, and measure what was lost.")] = False,
    device: Annotated[str | None, Option(help="Where to calibrate and evaluate. The GPU if there is one.")] = None,
    tokenizer: TokenizerName = None,
    revision: Revision = None,
    adapter: Adapter = None,
    generation_config: GenerationConfig = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace the file if it exists.")] = False,
) -> None:
    """Write a quantized GGUF. llama.cpp runs a T5's too."""
    from rich.console import Console  # these load here, and not for --help
    from rich.progress import Progress

    from pentode.backends.select import backend_for, resolve_device
    from pentode.formats import FORMATS, named_format
    from pentode.runtime.files.output import require_writable
    from pentode.runtime.generation_config import forced_first
    from pentode.runtime.inputs import InputReader
    from pentode.runtime.models import costs
    from pentode.runtime.opening import open_checkpoint
    from pentode.runtime.quantize import quality
    from pentode.runtime.quantize.calibration import calibrated_blocks
    from pentode.runtime.quantize.convert import write_quantized
    from pentode.runtime.quantize.prompts import PROMPTS
    from pentode.runtime.quantize.text import read_prompts
    from pentode.runtime.saving import gguf_path

    block_format, path = named_format(quant, FORMATS), gguf_path(output)
    if calibrate is None and (source_lang or target_lang):
        raise ArgumentError("--source-lang and --target-lang are for --calibrate: the file keeps every language")
    _require_another_file(path, model)
    require_writable(path, overwrite)
    if device is not None:
        resolve_device(device)
    settings = parsed_settings(generation_config)
    checkpoint, assets = open_checkpoint(
        model, tokenizer, revision=revision, adapter=adapter, generation_config=settings
    )
    _require_another_file(path, checkpoint.where)  # a folder may have stood for its one GGUF
    text_codec = assets.tokenizer
    if (evaluate or calibrate is not None) and not text_codec:
        flag = "--evaluate" if calibrate is None else "--calibrate"
        raise ArgumentError(f"{flag} needs a tokenizer, and {model} has none: give --tokenizer")
    reader = InputReader(text_codec, checkpoint.config, forced_first(assets.generation))
    reader = reader.in_languages(source_lang, target_lang)
    prompts = [] if calibrate is None else read_prompts(calibrate, reader, checkpoint.config.max_tokens)

    with Progress(console=Console(stderr=True), transient=True, disable=not sys.stderr.isatty()) as progress:
        calibrated = {}
        if prompts:
            task = progress.add_task("Calibrating", total=len(checkpoint.names))
            backend = backend_for(resolve_device(device))
            for name, blocks in calibrated_blocks(checkpoint, prompts, reader.languages, block_format, backend):
                calibrated[name] = blocks
                progress.advance(task)
            progress.remove_task(task)
        task = progress.add_task("Quantizing", total=len(checkpoint.names))
        write_quantized(path, checkpoint, assets, block_format, calibrated, lambda: progress.advance(task))
    sizes = {"original": costs.total(checkpoint).nbytes, block_format.name: path.stat().st_size}
    print_sections([("size", [(name, scaled(nbytes, "B")) for name, nbytes in sizes.items()])])

    if evaluate:
        measure = quality.of_answers if checkpoint.has_head else quality.of_embeddings
        original = quality.load_expanded(checkpoint, text_codec, device)
        trial = quality.trial_of(PROMPTS, reader.require_tokenizer(), checkpoint.config)
        measured = measure(original, pentode.load(path, device=device), trial)
        print_sections([(f"against the original, on {len(PROMPTS)} prompts", measured.formatted())])
        if measured.is_poor:
            log.warning("This is a large loss: check %s on your own task, or use more bits", output)


def _require_another_file(output: Path, model: str) -> None:
    if output.exists() and os.path.exists(source := os.path.expanduser(model)) and output.samefile(source):
        raise ArgumentError(f"{output} is the model itself, whose precision would be lost: write another file")
