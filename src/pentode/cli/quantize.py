"""pentode quantize"""

import logging
import sys
from typing import Annotated

from typer import Argument, Option

import pentode
from pentode.cli.options import ModelName, TokenizerName
from pentode.cli.tables import print_sections, scaled
from pentode.core.errors import ArgumentError

log = logging.getLogger("pentode")


def quantize(
    model: ModelName,
    output: Annotated[str, Argument(help="The .gguf file to write.")],
    quant: Annotated[str, Option(help="q8_0 or q4_0.")],
    evaluate: Annotated[bool, Option("--evaluate", help="Then load both models, and measure what was lost.")] = False,
    device: Annotated[str | None, Option(help="Where to evaluate. The GPU if there is one.")] = None,
    tokenizer: TokenizerName = None,
) -> None:
    """Write a quantised GGUF that Pentode and llama.cpp run."""
    from rich.console import Console  # these load here, and not for --help
    from rich.progress import Progress

    from pentode.backends.select import resolve_device
    from pentode.files.source import local_file
    from pentode.formats import FORMATS, named_format
    from pentode.model.opening import open_checkpoint
    from pentode.model.saving import gguf_path
    from pentode.quantize import quality
    from pentode.quantize.convert import write_quantized
    from pentode.quantize.prompts import PROMPTS
    from pentode.t5 import census

    block_format, path = named_format(quant, FORMATS), gguf_path(output)
    if (source := local_file(model)) and path.exists() and source.samefile(path):
        raise ArgumentError(f"{output} is the model itself, whose precision would be lost: write another file")
    if device is not None:
        resolve_device(device)
    checkpoint, text_codec = open_checkpoint(model, tokenizer)
    if evaluate and not text_codec:
        raise ArgumentError(f"--evaluate needs a tokenizer, and {model} has none: give --tokenizer")

    with Progress(console=Console(stderr=True), transient=True, disable=not sys.stderr.isatty()) as progress:
        task = progress.add_task("Quantising", total=len(checkpoint.names))
        write_quantized(path, checkpoint, text_codec, block_format, lambda: progress.advance(task))
    sizes = {"original": census.total(checkpoint).nbytes, block_format.name: path.stat().st_size}
    print_sections([("size", [(name, scaled(nbytes, "B")) for name, nbytes in sizes.items()])])

    if evaluate:
        measure = quality.of_answers if checkpoint.has_decoder else quality.of_embeddings
        original = quality.load_expanded(checkpoint, text_codec, device)
        figures, is_poor = measure(original, pentode.load(path, device=device), PROMPTS)
        print_sections([(f"against the original, on {len(PROMPTS)} prompts", list(figures.items()))])
        if is_poor:
            log.warning("This is a large loss: check %s on your own task, or use more bits", output)
