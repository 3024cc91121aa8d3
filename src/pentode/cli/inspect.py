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
    from pentode.runtime.models import costs
    from pentode.runtime.models.names import HEAD
    from pentode.runtime.models.spec import Relative
    from pentode.runtime.opening import open_checkpoint  # these load here, and not for --help

    checkpoint, assets = open_checkpoint(name, revision=revision, adapter=adapter)
    if tokenizer := assets.tokenizer:
        tokenizer.encode("")  # damage shows only when it is used
    config, has_decoder = checkpoint.config, checkpoint.has_decoder
    head = "its own" if checkpoint.head == HEAD else "the embedding"
    stacks = [config.encoder, *[config.decoder] * has_decoder]

    def of_stacks(*values: object) -> str:
        return "{} in the encoder, {} in the decoder".format(*values) if len({*values}) > 1 else str(values[0])

    if isinstance(positions := config.positions, Relative):
        tables = "each layer" if checkpoint.has_bias_in_every_layer("encoder") else "each stack"
        placing = "position bias", "{} buckets to distance {}, a table for {}".format(*positions, tables)
    else:
        placing = "positions", f"{positions.length}, {'sinusoidal' if positions.sinusoids else 'learnt'}"
    norm = "LayerNorm" if config.family.has_layer_norm else "RMSNorm"
    activation = "gated " * checkpoint.is_gated + config.activation
    vocabulary = of_stacks(config.source_vocabulary, config.vocabulary)
    architecture = [
        ("family", config.family.name),
        ("encoder layers", str(config.encoder.depth)),
        ("decoder layers", str(config.decoder.depth) if has_decoder else "none"),
        ("width", str(config.width)),
        ("attention", of_stacks(*(f"{x.heads} heads of {x.head_size}" for x in stacks))),
        ("feed-forward", f"{of_stacks(*(x.feed_forward_width for x in stacks))}, {activation}"),
        ("norm", f"{norm}, {'after' if config.family.is_post_norm else 'before'} each sublayer"),
        placing,
        ("vocabulary", f"{vocabulary}, with {'a' if tokenizer else 'no'} tokenizer"),
        (
            "head",
            head if checkpoint.has_head else f"classifies as {some_of(config.labels, 20)}" if has_decoder else "none",
        ),
    ]
    yield "architecture", architecture
    if tokenizer and (languages := tokenizer.languages):
        sides = {"source_lang": languages.sources, "target_lang": languages.targets}
        if languages.sources == languages.targets:
            sides = {"source or target": languages.sources}
        if codes := [(side, ", ".join(sorted(own))) for side, own in sides.items() if own]:
            yield "languages", codes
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
        cached = 2 * config.decoder.depth * config.decoder.attention_width
        rows += [("output", cost(of_output)), ("cache", f"{cached:,} values, for either")]
    yield "cost of a token", rows
