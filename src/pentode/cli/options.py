"""The arguments of every command that runs a model."""

from typing import Annotated

from typer import Argument, Option

ModelName = Annotated[str, Argument(help="A Hugging Face hub id, a folder, a GGUF or an encoder's one file.")]
Texts = Annotated[list[str] | None, Argument(help="Inputs. With none, they come from --input or standard input.")]
Quant = Annotated[str | None, Option(help="Quantise while loading: q8_0 or q4_0.")]
Device = Annotated[str | None, Option(help="cpu, cuda or cuda:N. The GPU if there is one.")]
Dtype = Annotated[str | None, Option(help="float32 (the CPU's default), bfloat16 (a GPU's) or float16.")]
TokenizerName = Annotated[str | None, Option(help="A hub id, folder or tokenizer file, if not the model's own.")]
