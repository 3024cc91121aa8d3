"""The tensors that a T5 checkpoint must hold, under the names that transformers gives them."""

import logging
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from pentode.core.errors import ModelError, some_of
from pentode.core.facts import FLOATS, dtype_name
from pentode.runtime.files.stored import Stored, are_equal, floats
from pentode.runtime.models.t5.config import Config

log = logging.getLogger("pentode")

EMBEDDING = "shared.weight"
HEAD = "lm_head.weight"
# Usually other names for the embedding. A Checkpoint has the decoder's only where fine-tuning has made it differ.
EMBEDDING_ALIASES = ENCODER_EMBEDDING, DECODER_EMBEDDING = "encoder.embed_tokens.weight", "decoder.embed_tokens.weight"
BY_TOKEN = EMBEDDING, DECODER_EMBEDDING, HEAD  # the matrices that have a row for each token
_CLASSIFIER = "classification_head."
CLASSIFIER = tuple(f"{_CLASSIFIER}{layer}.{part}" for layer in ("dense", "out_proj") for part in ("weight", "bias"))
# Early T5 files hold this table, which nothing has ever read.
_UNUSED = "decoder.block.0.layer.1.EncDecAttention.relative_attention_bias.weight"

SELF_ATTENTION, CROSS_ATTENTION, FEED_FORWARD = "SelfAttention", "EncDecAttention", "DenseReluDense"
_SUBLAYERS = {
    "encoder": (SELF_ATTENTION, FEED_FORWARD),
    "decoder": (SELF_ATTENTION, CROSS_ATTENTION, FEED_FORWARD),
}


@dataclass(frozen=True)
class Sublayer:
    stack: str
    layer: int
    kind: str

    @classmethod
    def of(cls, name: str) -> "Sublayer":
        """The one that holds a tensor."""
        stack, _, layer, _, place = name.split(".")[:5]
        return cls(stack, int(layer), _SUBLAYERS[stack][int(place)])

    @property
    def norm(self) -> str:
        return f"{self._prefix}.layer_norm.weight"

    @property
    def bias_table(self) -> str:
        return self.matrix("relative_attention_bias")

    def matrix(self, role: str) -> str:
        return f"{self._prefix}.{self.kind}.{role}.weight"

    @property
    def _prefix(self) -> str:
        return f"{self.stack}.block.{self.layer}.layer.{_SUBLAYERS[self.stack].index(self.kind)}"


def final_norm(stack: str) -> str:
    return f"{stack}.final_layer_norm.weight"


def is_table(name: str) -> bool:
    """Whether it is small, and stays in float32."""
    return name in CLASSIFIER or name.endswith(("layer_norm.weight", "relative_attention_bias.weight"))


def without_wrapper(name: str) -> str:
    """A model with a classification head holds its T5 as `transformer`."""
    return name.removeprefix("transformer.")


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
        self.may_hold_output_scale = False  # in the decoder's last norm, as Pentode's GGUFs do
        self.has_classifier = any(name.startswith(_CLASSIFIER) for name in tensors)
        tensors = renamed(tensors, without_wrapper, where) if self.has_classifier else tensors
        self.tensors = {name: t for name, t in tensors.items() if name not in (*EMBEDDING_ALIASES, _UNUSED)}
        self.has_decoder = self.has_classifier or any(name.startswith("decoder.") for name in self.tensors)
        self.is_gated = any(".wi_0." in name or ".wi_1." in name for name in self.tensors)
        self._untie_embeddings([tensors.get(name) for name in (EMBEDDING, *EMBEDDING_ALIASES)])
        if not self.has_head:
            self.tensors.pop(HEAD, None)
        if complaints := self._complaints():
            raise ModelError(f"the weights of {where} do not fit its config. {'. '.join(complaints)}")
        self.config = replace(config, labels=self._labels() if self.has_classifier else ())

    @property
    def has_head(self) -> bool:
        """Whether it gives logits over the vocabulary."""
        return self.has_decoder and not self.has_classifier

    def depth(self, stack: str) -> int:
        return self.config.encoder_layers if stack == "encoder" else self.config.decoder_layers

    def has_bias_in_every_layer(self, stack: str) -> bool:
        later_layers = range(1, self.depth(stack))
        return any(Sublayer(stack, layer, SELF_ATTENTION).bias_table in self.tensors for layer in later_layers)

    @cached_property
    def head_is_embedding(self) -> bool:
        return HEAD not in self.tensors or are_equal(self.tensors[HEAD], self.tensors[EMBEDDING])

    @property
    def scales_output(self) -> bool:
        stated = False if self.has_classifier else self.config.scales_output
        return self.head_is_embedding if stated is None else stated

    @property
    def names(self) -> list[str]:
        """In the model's order, and without a head that only repeats the embedding."""
        return [name for name, _ in self._shapes() if not (name == HEAD and self.head_is_embedding)]

    def table(self, name: str) -> Tensor:
        """A norm's weights or a bias table, as a float32 copy. The decoder's last norm takes in the head's scale."""
        is_scaled = name == final_norm("decoder") and self.scales_output
        return floats(self.tensors[name]).float() * (self.config.width**-0.5 if is_scaled else 1)

    def warn_if_headless(self) -> None:
        """For a model of a kind that should have a head of its own."""
        if self.has_head and HEAD not in self.tensors:
            log.warning("Using the embedding as the head. If this is a Flan, v1.1 or mT5 model, its own head is lost")

    def _untie_embeddings(self, stored: list[Stored | None]) -> None:
        """As in transformers, one that is absent is the shared one, and those that differ stay apart."""
        if not (present := [x for x in stored if x is not None]):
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

    def _shapes(self) -> Iterator[tuple[str, tuple[int, ...]]]:
        config = self.config
        yield EMBEDDING, (config.vocabulary, config.width)
        if DECODER_EMBEDDING in self.tensors:
            yield DECODER_EMBEDDING, (config.vocabulary, config.width)
        if self.has_head and (HEAD in self.tensors or not config.tied):
            yield HEAD, (config.vocabulary, config.width)
        if self.has_classifier:
            width, labels = config.width, max(len(self._labels()), 1)
            yield from zip(CLASSIFIER, [(width, width), (width,), (labels, width), (labels,)], strict=True)
        for stack in ("encoder", "decoder") if self.has_decoder else ("encoder",):
            yield final_norm(stack), (config.width,)
            tables = self.depth(stack) if self.has_bias_in_every_layer(stack) else 1
            for layer in range(tables):
                yield Sublayer(stack, layer, SELF_ATTENTION).bias_table, (config.buckets, config.heads)
            for layer in range(self.depth(stack)):
                for kind in _SUBLAYERS[stack]:
                    yield from self._sublayer_shapes(Sublayer(stack, layer, kind))

    def _sublayer_shapes(self, sublayer: Sublayer) -> Iterator[tuple[str, tuple[int, ...]]]:
        config = self.config
        if sublayer.kind == FEED_FORWARD:
            inputs, output, inner = self.feed_forward_inputs, "wo", config.feed_forward_width
        else:
            inputs, output, inner = ("q", "k", "v"), "o", config.attention_width
        yield sublayer.norm, (config.width,)
        yield from ((sublayer.matrix(role), (inner, config.width)) for role in inputs)
        yield sublayer.matrix(output), (config.width, inner)

    @property
    def feed_forward_inputs(self) -> tuple[str, ...]:
        return ("wi_0", "wi_1") if self.is_gated else ("wi",)  # wi_0 is the gate
