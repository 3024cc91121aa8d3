"""A checkpoint with an adapter merged in. A merged matrix is computed when it is read, so one is held at a time."""

from dataclasses import replace
from typing import Any

from torch.nn.functional import pad

from pentode.core.errors import ModelError, some_of
from pentode.runtime.files.peft_adapter import Adapter
from pentode.runtime.files.stored import floats
from pentode.runtime.models.checkpoint import Checkpoint
from pentode.runtime.models.names import (
    CLASSIFIER,
    DECODER_EMBEDDING,
    EMBEDDING,
    EMBEDDING_ALIASES,
    ENCODER_EMBEDDING,
    HEAD,
    LOGITS_BIAS,
    weight_of,
)


def adapted(base: Checkpoint, adapter: Adapter) -> Checkpoint:
    """In PEFT, the modules that share the embedding are adapted one by one, so they are untied here."""
    parts = adapter.loras, adapter.copies, adapter.base_weights
    tables: list[Any] = [{base.naming.without_wrapper(name): x for name, x in part.items()} for part in parts]
    adapter = Adapter(adapter.where, *tables)
    head = {name: adapter.copies[name] for name in CLASSIFIER if name in adapter.copies}
    tied = [ENCODER_EMBEDDING, *{DECODER_EMBEDDING} - base.tensors.keys()] if base.has_decoder else [ENCODER_EMBEDDING]
    tied += [HEAD] * (base.has_head and base.head == EMBEDDING)
    # The module `shared` is never called, so a LoRA on it changes nothing, and a copy matters only for new rows.
    saved = (adapter.base_weights[name] for name in (EMBEDDING, *tied) if name in adapter.base_weights)
    shared, copy = next(saved, base.tensors[EMBEDDING]), adapter.copies.get(EMBEDDING)
    if copy is not None and copy.shape != shared.shape:
        shared = copy
    tensors = base.tensors | dict.fromkeys([EMBEDDING, *tied], shared) | head
    if base.head == DECODER_EMBEDDING:
        tensors[HEAD] = adapter.base_weights.get(DECODER_EMBEDDING, tensors[DECODER_EMBEDDING])

    if unknown := sorted({*adapter.base_weights, *adapter.copies, *adapter.loras} - tensors.keys()):
        raise ModelError(f"the adapter {adapter.where} is for {some_of(unknown)}, which {base.where} does not have")
    if base.may_hold_output_scale and head and not base.has_classifier:
        raise ModelError(
            f"the adapter {adapter.where} adds a head after a norm that a GGUF rescales: load the original model"
        )
    if base.may_hold_output_scale and (norm := weight_of(base.naming.final_norm, "decoder")) in adapter.copies:
        raise ModelError(f"the adapter {adapter.where} replaces {norm}, which a GGUF rescales: load the original model")
    tensors |= adapter.base_weights | adapter.copies
    tensors |= {name: lora.merged_into(tensors[name], name) for name, lora in adapter.loras.items()}
    del tensors[EMBEDDING]

    source, target = (next(iter(tensors.get(name, tensors[ENCODER_EMBEDDING]).shape), 0) for name in EMBEDDING_ALIASES)
    sizes = (target, source) if base.config.encoder_vocabulary else (source, None)
    config = replace(base.config, vocabulary=sizes[0], encoder_vocabulary=sizes[1], scales_output=base.scales_output)
    if LOGITS_BIAS in tensors:  # transformers resizes it with the embedding, and PEFT does not save it
        tensors[LOGITS_BIAS] = pad(floats(tensors[LOGITS_BIAS]), (0, config.vocabulary - base.config.vocabulary))
    return Checkpoint(config, tensors, f"{base.where} with {adapter.where}", base.release)
