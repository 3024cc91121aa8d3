"""pentode score"""

from typing import Annotated

from typer import Option

import pentode
from pentode.cli.options import Device, Dtype, ModelName, Quant, Texts, TokenizerName
from pentode.core.errors import ArgumentError


def score(
    model: ModelName,
    texts: Texts,
    targets: Annotated[list[str], Option("--target", help="The answer to score: one for all texts, or one for each.")],
    quant: Quant = None,
    device: Device = None,
    dtype: Dtype = None,
    tokenizer: TokenizerName = None,
) -> None:
    """Print the log-probability of each text's target, with its end token, one to a line."""
    if len(targets) not in (1, len(texts)):
        raise ArgumentError(f"give one --target, or one for each of the {len(texts)} texts, not {len(targets)}")
    loaded = pentode.load(model, device=device, quant=quant, dtype=dtype, tokenizer=tokenizer)
    for by_token in loaded.score(texts, targets * (len(texts) // len(targets))):
        print(f"{float(by_token.sum()):.6g}")
