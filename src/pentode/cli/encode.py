"""pentode encode"""

from pathlib import Path
from typing import Annotated

from typer import Option

import pentode
from pentode.cli.options import Device, Dtype, ModelName, Quant, Texts, TokenizerName
from pentode.core.errors import ArgumentError, ModelError
from pentode.files.output import require_writable, whole_file


def encode(
    model: ModelName,
    texts: Texts,
    output: Annotated[Path, Option(help="A .safetensors or .npy file to write.")],
    quant: Quant = None,
    device: Device = None,
    dtype: Dtype = None,
    tokenizer: TokenizerName = None,
) -> None:
    """Write the encoder's output for each text, with zeros after each that is short of the longest."""
    if (suffix := output.suffix.lower()) not in (".safetensors", ".npy"):
        raise ArgumentError(f"--output must end in .safetensors or .npy, but is {output}")
    require_writable(output)
    import numpy as np  # these load here, and not for --help
    import safetensors.torch
    import torch

    loaded = pentode.load(model, device=device, quant=quant, dtype=dtype, tokenizer=tokenizer)
    embeddings = loaded.encode(texts).cpu()
    if embeddings.isnan().any():
        raise ModelError("the model produced NaN: its weights may be damaged")
    with whole_file(output) as file:
        if suffix == ".npy":
            np.save(file, (embeddings.float() if embeddings.dtype == torch.bfloat16 else embeddings).numpy())
        else:
            lengths = torch.tensor([len(loaded.tokenize(text)) for text in texts])
            file.write(safetensors.torch.save({"embeddings": embeddings, "lengths": lengths}))
