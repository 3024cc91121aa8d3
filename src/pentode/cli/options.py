"""The arguments of every command that runs a model."""

import json
from collections.abc import Mapping
from typing import Annotated, Any

from typer import Argument, Option

from pentode.core.errors import ArgumentError
from pentode.runtime.options import DECLARATIONS

ModelName = Annotated[str, Argument(help="A Hugging Face hub id, a folder, a GGUF or a T5 encoder's one file.")]
Texts = Annotated[list[str] | None, Argument(help="Inputs. With none, they come from --input or standard input.")]
Quant = Annotated[str | None, Option(help="Quantize while loading: q8_0 or q4_0.")]
Device = Annotated[str | None, Option(help="cpu, cuda or cuda:N. The GPU if there is one.")]
Dtype = Annotated[str | None, Option(help="float32 (the CPU's default), bfloat16 (a GPU's) or float16.")]
TokenizerName = Annotated[str | None, Option(help="A hub id, folder or tokenizer file, if not the model's own.")]
Revision = Annotated[str | None, Option(help="A branch, tag or commit of a model on the hub.")]
Adapter = Annotated[str | None, Option(help="The folder or hub id of a LoRA to merge.")]
GenerationConfig = Annotated[
    str | None, Option(metavar="JSON", help="Generation settings in place of the model's own; '{}' for none.")
]
MaxInputTokens = Annotated[int | None, Option(help=DECLARATIONS["max_input_tokens"].help)]
LANGUAGE_FLAGS = {
    name: Annotated[str | None, Option(metavar="CODE", help=DECLARATIONS[name].help)]
    for name in ("source_lang", "target_lang")
}
MODEL_FLAGS = {
    "quant": Quant,
    "device": Device,
    "dtype": Dtype,
    "tokenizer": TokenizerName,
    "revision": Revision,
    "adapter": Adapter,
}


def load_arguments(given: Mapping[str, Any]) -> dict[str, Any]:
    """The keywords of `pentode.load`, from a command's arguments."""
    arguments = {name: given[name] for name in MODEL_FLAGS}
    return arguments | {"generation_config": parsed_settings(given.get("generation_config"))}


def languages(given: Mapping[str, Any]) -> dict[str, Any]:
    return {name: given[name] for name in LANGUAGE_FLAGS}


def parsed_settings(text: str | None) -> Any:
    return (
        None
        if text is None
        else parsed_json(text, "--generation-config must be a JSON object, such as '{\"num_beams\": 4}'")
    )


def parsed_json(text: str, complaint: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ArgumentError(f"{complaint}: {error}") from None
