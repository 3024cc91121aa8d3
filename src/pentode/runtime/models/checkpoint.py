"""The tensors that a checkpoint must hold, under the names that transformers gives them."""

import logging
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from pentode.core.errors import ModelError, some_of
from pentode.core.facts import FLOATS, dtype_name
from pentode.runtime.files.stored import Stored, are_equal, floats
from pentode.runtime.models.names import (
    CLASSIFIER,
    CLASSIFIER_PREFIX,
    DECODER_EMBEDDING,
    EMBEDDING,
    EMBEDDING_ALIASES,
    FEED_FORWARD,
    HEAD,
    LOGITS_BIAS,
    SELF_ATTENTION,
    SUBLAYERS,
    Sublayer,
    bias_of,
    weight_of,
)
from pentode.runtime.models.spec import Config, Relative

log = logging.getLogger("pentode")

Shapes = Iterator[tuple[str, tuple[int, ...]]]


class Norms(NamedTuple):
    """A stack's, by their weights' names and by where they are applied.

    A post-norm stack is a pre-norm one whose norms have each moved on by a sublayer: the first sublayer's input gets
    the embedding's norm, if there is one, and the last sublayer's norm ends the stack.
    """

    of_embedding: str | None
    of_inputs: dict[Sublayer, str | None]
    last: str


def renamed(tensors: Mapping[str, Stored], rename: Callable[[str], str], where: str) -> dict[str, Stored]:
    result: dict[str, Stored] = {}
    for name, tensor in tensors.items():
        if result.setdefault(rename(name), tensor) is not tensor:
            raise ModelError(f"{where} holds {name!r} under another name too")
    return result


class Checkpoint:
    """Tensors that fit their config. Construction reports every kind of misfit in one error."""

    def __init__(
        self, config: Config, tensors: Mapping[str, Stored], where: str, release: Callable[[], None] = lambda: None
    ) -> None:
        """`release` gives back the memory of what has been read from the file."""
        self.config, self.where, self.release = config, where, release
        self.naming = naming = config.family.names
        self.may_hold_output_scale = False  # in the decoder's last norm, as Pentode's GGUFs of a T5 do
        tensors = renamed(tensors, naming.without_wrapper, where)
        self.tensors = {
            n: x for n, x in tensors.items() if n not in EMBEDDING_ALIASES and not n.endswith(naming.unused)
        }
        self.has_classifier = any(name.startswith(CLASSIFIER_PREFIX) for name in tensors)
        self.has_decoder = self.has_classifier or any(name.startswith("decoder.") for name in self.tensors)
        gating = [f".{module}." for role, module in naming.roles[FEED_FORWARD].items() if role.startswith("gate")]
        self.is_gated = any(module in name for name in self.tensors for module in gating)
        self._untie_embeddings([tensors.get(name) for name in (EMBEDDING, *EMBEDDING_ALIASES)])
        if not self.has_head:
            self.tensors = {name: x for name, x in self.tensors.items() if name not in (HEAD, LOGITS_BIAS)}
        if complaints := self._complaints():
            raise ModelError(f"the weights of {where} do not fit its config. {'. '.join(complaints)}")
        self.config = replace(config, labels=self._labels() if self.has_classifier else ())

    @property
    def has_head(self) -> bool:
        """Whether it gives logits over the vocabulary."""
        return self.has_decoder and not self.has_classifier

    @property
    def stacks(self) -> tuple[str, ...]:
        return ("encoder", "decoder") if self.has_decoder else ("encoder",)

    def has_bias_in_every_layer(self, stack: str) -> bool:
        later = (Sublayer(stack, layer, SELF_ATTENTION) for layer in range(1, self.config.layers(stack).depth))
        return any(self.naming.weight(sublayer, "position_bias") in self.tensors for sublayer in later)

    @cached_property
    def head(self) -> str:
        """The name of the matrix that serves as the head, which is an embedding's if they are tied."""
        embedding = DECODER_EMBEDDING if self.config.encoder_vocabulary and self.has_decoder else EMBEDDING
        return embedding if HEAD not in self.tensors or are_equal(self.tensors[HEAD], self.tensors[embedding]) else HEAD

    @property
    def scales_output(self) -> bool:
        stated = False if self.has_classifier else self.config.scales_output
        return self.head != HEAD if stated is None else stated

    @property
    def feed_forward_inputs(self) -> tuple[str, ...]:
        return ("gate", "gated_up") if self.is_gated else ("up",)

    @property
    def names(self) -> list[str]:
        """In the model's order, and without a head that only repeats the embedding."""
        return [name for name, _ in self._shapes() if name != HEAD or self.head == HEAD]

    def norms(self, stack: str) -> Norms:
        family, sublayers = self.config.family, self._sublayers(stack)
        first = weight_of(self.naming.embedding_norm, stack) if family.norms_embedding else None
        own = [self.naming.weight(sublayer, "norm") for sublayer in sublayers]
        if family.is_post_norm:
            return Norms(None, dict(zip(sublayers, [first, *own[:-1]], strict=True)), own[-1])
        return Norms(first, dict(zip(sublayers, own, strict=True)), weight_of(self.naming.final_norm, stack))

    def table(self, name: str) -> Tensor:
        """One that `Names.is_table`, as a float32 copy. The decoder's last norm takes in the head's scale."""
        is_scaled = name == weight_of(self.naming.final_norm, "decoder") and self.scales_output
        return floats(self.tensors[name]).float() * (self.config.width**-0.5 if is_scaled else 1)

    def warn_if_headless(self) -> None:
        """For a model of a kind that should have a head of its own."""
        if self.has_head and HEAD not in self.tensors:
            log.warning("Using the embedding as the head. If this is a Flan, v1.1 or mT5 model, its own head is lost")

    def _untie_embeddings(self, stored: list[Stored | None]) -> None:
        """As in transformers, one that is absent is that to which it is tied, and those that differ stay apart."""
        is_surely_tied = self.config.tied and self.config.scales_output is not None  # some configs say so of any head
        tied_head = self.tensors.get(HEAD) if is_surely_tied else None
        if self.config.encoder_vocabulary:
            own = {EMBEDDING: stored[1], DECODER_EMBEDDING: tied_head if stored[2] is None else stored[2]}
            self.tensors |= {name: x for name, x in own.items() if x is not None}
            return
        if not (present := [x for x in (*stored, tied_head) if x is not None]):
            return
        shared, of_encoder, of_decoder = (present[0] if x is None else x for x in stored)
        self.tensors[EMBEDDING] = shared
        if not are_equal(of_encoder, shared):
            self.tensors[EMBEDDING] = of_encoder
            if self.config.tied:
                self.tensors.setdefault(HEAD, shared)
        if self.has_decoder and not are_equal(of_decoder, self.tensors[EMBEDDING]):
            self.tensors[DECODER_EMBEDDING] = of_decoder

    def _labels(self) -> tuple[str, ...]:
        """transformers leaves the usual names out of a config."""
        given, outputs = self.config.labels, self.tensors.get(CLASSIFIER[-1])
        if outputs is None or len(outputs.shape) != 1 or not all(name.startswith("LABEL_") for name in given):
            return given
        return given if len(given) == outputs.shape[0] else tuple(f"LABEL_{i}" for i in range(outputs.shape[0]))

    def _complaints(self) -> list[str]:
        wanted, held = dict(self._shapes()), self.tensors
        faults = {
            "Missing": [name for name in wanted if name not in held],
            "Misshapen": [
                f"{name} is {list(held[name].shape)} and should be {list(shape)}"
                for name, shape in wanted.items()
                if name in held and held[name].shape != shape
            ],
            "Not floating-point": [
                f"{name} is {dtype_name(tensor.dtype)}"
                for name, tensor in held.items()
                if name in wanted and tensor.dtype not in (*FLOATS, torch.float64)
            ],
            "Unexpected": [name for name in held if name not in wanted],
        }
        return [f"{fault}: {some_of(names)}" for fault, names in faults.items() if names]

    def _shapes(self) -> Shapes:
        config = self.config
        yield EMBEDDING, (config.source_vocabulary, config.width)
        if DECODER_EMBEDDING in self.tensors or (config.encoder_vocabulary and self.has_decoder):
            yield DECODER_EMBEDDING, (config.vocabulary, config.width)
        if self.has_head and (HEAD in self.tensors or not config.tied):
            yield HEAD, (config.vocabulary, config.width)
        if config.family.has_logits_bias and LOGITS_BIAS in self.tensors:
            yield LOGITS_BIAS, (1, config.vocabulary)
        if self.has_classifier:
            width, labels = config.width, max(len(self._labels()), 1)
            yield from zip(CLASSIFIER, [(width, width), (width,), (labels, width), (labels,)], strict=True)
        for stack in self.stacks:
            if not config.family.is_post_norm:
                yield from self._norm_shapes(weight_of(self.naming.final_norm, stack))
            if config.family.norms_embedding:
                yield from self._norm_shapes(weight_of(self.naming.embedding_norm, stack))
            yield from self._position_shapes(stack)
            for sublayer in self._sublayers(stack):
                yield from self._sublayer_shapes(sublayer)

    def _sublayers(self, stack: str) -> list[Sublayer]:
        return [Sublayer(stack, i, kind) for i in range(self.config.layers(stack).depth) for kind in SUBLAYERS[stack]]

    def _position_shapes(self, stack: str) -> Shapes:
        positions, layers = self.config.positions, self.config.layers(stack)
        if isinstance(positions, Relative):
            for layer in range(layers.depth if self.has_bias_in_every_layer(stack) else 1):
                table = self.naming.weight(Sublayer(stack, layer, SELF_ATTENTION), "position_bias")
                yield table, (positions.buckets, layers.heads)
        elif (table := weight_of(self.naming.positions, stack)) in self.tensors or not positions.sinusoids:
            yield table, (positions.offset + positions.length, self.config.width)

    def _sublayer_shapes(self, sublayer: Sublayer) -> Shapes:
        width, layers = self.config.width, self.config.layers(sublayer.stack)
        if sublayer.kind == FEED_FORWARD:
            inputs, output, inner = self.feed_forward_inputs, "down", layers.feed_forward_width
        else:
            inputs, output, inner = ("q", "k", "v"), "o", layers.attention_width
        yield from self._norm_shapes(self.naming.weight(sublayer, "norm"))
        for role, shape in (dict.fromkeys(inputs, (inner, width)) | {output: (width, inner)}).items():
            yield (name := self.naming.weight(sublayer, role)), shape
            if self.config.family.has_biases:
                yield bias_of(name), shape[:1]

    def _norm_shapes(self, name: str) -> Shapes:
        yield name, (self.config.width,)
        if self.config.family.has_layer_norm:
            yield bias_of(name), (self.config.width,)
