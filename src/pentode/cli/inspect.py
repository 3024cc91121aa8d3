"""pentode inspect"""

import json
from collections.abc import Iterator

from pentode.cli.options import Adapter, ModelName, Revision
from pentode.cli.tables import Rows, print_sections, scaled
from pentode.core.errors import some_of


def inspect(model: ModelName, revision: Revision = None, adapter: Adapter = None) -> None:
    """Show a model's architecture, formats, size and cost for each token, without loading its weights."""
    print_sections(_sections(model, revision, adapter))


def _sections(name: str, revision: str | None, adapter: str | None) -> Iterator[tuple[str, Rows]]:
    from pentode.runtime.models.t5 import costs
    from pentode.runtime.opening import open_checkpoint  # these load here, and not for --help

    checkpoint, assets = open_checkpoint(name, revision=revision, adapter=adapter)
    if tokenizer := assets.tokenizer:
        tokenizer.encode("")  # damage shows only when it is used
    config, has_decoder = checkpoint.config, checkpoint.has_decoder
    tables = "each layer" if checkpoint.has_bias_in_every_layer("encoder") else "each stack"
    head = "the embedding" if checkpoint.head_is_embedding else "its own"
    architecture = [
        ("encoder layers", str(config.encoder_layers)),
        ("decoder layers", str(config.decoder_layers) if has_decoder else "none"),
        ("width", str(config.width)),
        ("attention", f"{config.heads} heads of {config.head_size}"),
        ("feed-forward", f"{config.feed_forward_width}, {'gated ' * checkpoint.is_gated}{config.activation}"),
        ("position bias", f"{config.buckets} buckets to distance {config.max_distance}, a table for {tables}"),
        ("vocabulary", f"{config.vocabulary}, with {'a' if tokenizer else 'no'} tokenizer"),
        (
            "head",
            head if checkpoint.has_head else f"classifies as {some_of(config.labels, 20)}" if has_decoder else "none",
        ),
    ]
    yield "architecture", architecture
    if assets.generation:
        yield "generation settings", [(setting, json.dumps(value)) for setting, value in assets.generation.items()]
    if modules := assets.sentence_modules:
        yield "sentence-transformers", [("modules", ", ".join(module.kind for module in modules.modules))]

    def size(tally: costs.Tally) -> str:
        tensors = f"{tally.tensors} tensor{'s' * (tally.tensors > 1)}"
        return f"{scaled(tally.nbytes, 'B')}: {tally.weights:,} weights in {tensors}"

    tallies = costs.by_format(checkpoint) | {"total": costs.total(checkpoint)}
    yield "size", [(kind, size(tally)) for kind, tally in tallies.items()]

    def cost(tally: costs.Tally) -> str:
        return f"{scaled(2 * tally.weights, 'FLOP')} over {scaled(tally.nbytes, 'B')} of weights"

    of_input, of_output = costs.per_token(checkpoint)
    rows = [("input", cost(of_input))]
    if checkpoint.has_head:
        cached = 2 * config.decoder_layers * config.attention_width
        rows += [("output", cost(of_output)), ("cache", f"{cached:,} values, for either")]
    yield "cost of a token", rows
