"""From the encoder's output to one vector for each text, as a sentence-transformers model's modules say."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from pentode.core.errors import ArgumentError, ArgumentTypeError, ModelError, some_of
from pentode.runtime.files.sentence_modules import Module, SentenceModules
from pentode.runtime.inputs import Row
from pentode.runtime.options import MAX_TOKENS

Layer = Callable[[Tensor], Tensor]


def _mean(states: Tensor, weights: Tensor, power: float = 1.0) -> Tensor:
    return (states * weights[..., None]).sum(1) / weights.sum(1, keepdim=True).clamp(min=1).float() ** power


def _at(states: Tensor, positions: Tensor) -> Tensor:
    return states[torch.arange(len(states), device=states.device), positions]


def _counting(mask: Tensor) -> Tensor:
    return mask * torch.arange(1, mask.shape[1] + 1, device=mask.device)


# Each takes float32 [texts, length, width] and the tokens that count. The order is that in which old configs join them.
_POOLINGS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "cls": lambda states, mask: _at(states, mask.int().argmax(1)),
    "max": lambda states, mask: states.masked_fill(~mask[..., None], -torch.inf).amax(1),
    "mean": _mean,
    "mean_sqrt_len_tokens": partial(_mean, power=0.5),
    "weightedmean": lambda states, mask: _mean(states, _counting(mask)),
    "lasttoken": lambda states, mask: _at(states, _counting(mask).argmax(1)),
}
_POOLING_FLAGS = "cls_token", "max_tokens", "mean_tokens", "mean_sqrt_len_tokens", "weightedmean_tokens", "lasttoken"
_POOLING_NAMES = {"first": "cls", "last": "lasttoken"} | {name: name for name in _POOLINGS}
_ACTIVATIONS: dict[str, Layer] = {
    "Identity": lambda x: x,
    "Tanh": torch.tanh,
    "ReLU": torch.relu,
    "GELU": functional.gelu,
    "SiLU": functional.silu,
    "Sigmoid": torch.sigmoid,
}
# Fields that Pentode runs with these values alone.
_USUAL: dict[str, object] = {
    "model_type": "SentenceTransformer",
    "transformer_task": "feature-extraction",
    "modality_config": {"text": {"method": "forward", "method_output_name": "last_hidden_state"}},
    "module_input_name": "sentence_embedding",
    **dict.fromkeys(("processing_kwargs", "query_length", "document_length", "query_expansion")),
    **dict.fromkeys(
        ("model_args", "tokenizer_args", "config_args", "model_kwargs", "processor_kwargs", "config_kwargs")
    ),
    "tokenizer_name_or_path": None,
}


@dataclass(frozen=True)
class Embedder:
    """The default is the mean of every token."""

    width: int  # of the vectors that it makes
    poolings: tuple[str, ...] = ("mean",)
    layers: tuple[Layer, ...] = ()
    prompt: str = ""
    pools_prompt: bool = True
    lowercases: bool = False
    max_tokens: int | None = None

    def with_options(self, pooling: str | None, normalize: bool | None) -> "Embedder":
        """Another pooling takes the place of the model's own, before the same layers."""
        require_options(pooling, normalize)
        poolings, layers = self.poolings, self.layers
        if pooling is not None:
            if len(poolings) > 1:
                raise ArgumentError(f"this model joins the poolings {', '.join(poolings)}: leave out the pooling")
            poolings = (_POOLING_NAMES[pooling],)
        if normalize is not None:
            last = max((index for index, layer in enumerate(layers) if layer is functional.normalize), default=None)
            layers = (
                (*layers, functional.normalize) if normalize else tuple(x for i, x in enumerate(layers) if i != last)
            )
        return replace(self, poolings=poolings, layers=layers)

    def text(self, text: str) -> str:
        """What the tokenizer is to read."""
        return (self.prompt + text).lower() if self.lowercases else self.prompt + text

    def row(self, row: Row) -> Row:
        """What the reader is to read. The model's own limit is for texts alone."""
        if isinstance(row.value, str):
            return row._replace(value=self.text(row.value), max_tokens=row.max_tokens or self.max_tokens)
        if self.prompt:
            raise ArgumentTypeError("this model puts a prompt before each text, so embed takes text and not ids")
        return row

    def describe_limit(self) -> str:
        return f"the model's max_seq_length of {self.max_tokens}"

    def vectors(self, states: Tensor, lengths: Sequence[int], prompt_tokens: int) -> Tensor:
        """states: [texts, length, d_model], padded."""
        positions, ends = (
            torch.arange(states.shape[1], device=states.device),
            torch.tensor(lengths, device=states.device),
        )
        mask, states = (
            (positions >= (0 if self.pools_prompt else prompt_tokens)) & (positions < ends[:, None]),
            states.float(),
        )
        with torch.autocast(states.device.type, enabled=False):
            vectors = torch.cat([_POOLINGS[name](states, mask) for name in self.poolings], 1)
            for layer in self.layers:
                vectors = layer(vectors)
        return vectors


def require_options(pooling: str | None, normalize: bool | None) -> None:
    if pooling is not None and pooling not in [*_POOLING_NAMES]:
        raise ArgumentError(f"unknown pooling {pooling!r}: choose from {', '.join(sorted(_POOLING_NAMES))}")
    if not isinstance(normalize, bool | None):
        raise ArgumentTypeError(f"normalize must be True or False, not {normalize!r}")


def embedder_of(described: SentenceModules | None, width: int, device: torch.device) -> Embedder:
    if described is None:
        return Embedder(width)
    try:
        return _build(described, width, device)
    except (KeyError, TypeError, RuntimeError, AttributeError, IndexError) as error:
        raise ModelError(
            f"the model's sentence-transformers modules are damaged, or do not fit together ({error!r})"
        ) from None


def _build(described: SentenceModules, width: int, device: torch.device) -> Embedder:
    modules, settings = [module for module in described.modules if module.kind != "Dropout"], described.settings
    kinds = [module.kind for module in modules]
    if kinds[:2] != ["Transformer", "Pooling"] or not set(kinds[2:]) <= _LAYERS.keys():
        raise _refusal(f"the modules {some_of(kinds, 8)}")
    for place, config in enumerate([settings, *(module.config for module in modules)]):
        usual = _USUAL | {"module_output_name": "token_embeddings" if place == 1 else "sentence_embedding"}
        if odd := [name for name, value in usual.items() if config.get(name) and config[name] != value]:
            raise _refusal(f"{odd[0]}={config[odd[0]]!r}")

    transformer, pooling, *rest = modules
    layers = [
        _LAYERS[x.kind](x._replace(weights={n: w.to(device).float() for n, w in x.weights.items()})) for x in rest
    ]
    if kept := settings.get("truncate_dim"):
        layers.append(lambda vectors: vectors[:, :kept])
    limit, prompt_name = transformer.config.get("max_seq_length") or MAX_TOKENS + 1, settings.get("default_prompt_name")
    embedder = Embedder(
        width=0,
        poolings=_poolings(pooling.config),
        layers=tuple(layers),
        prompt="" + (settings["prompts"][prompt_name] or "") if prompt_name else "",
        pools_prompt=pooling.config.get("include_prompt", True),
        lowercases=transformer.config.get("do_lower_case", False),
        max_tokens=max(int(limit), 1) if limit <= MAX_TOKENS else None,  # a tokenizer with no limit says 1e30
    )
    return replace(embedder, width=embedder.vectors(torch.ones(1, 1, width, device=device), [1], 0).shape[1])


def _poolings(config: Mapping[str, Any]) -> tuple[str, ...]:
    flagged = [name for name, flag in zip(_POOLINGS, _POOLING_FLAGS, strict=True) if config.get(f"pooling_mode_{flag}")]
    names = config.get("pooling_mode") or flagged or "mean"
    return (names,) if isinstance(names, str) else tuple(names)


def _dense(module: Module) -> Layer:
    path, weights = module.config.get("activation_function", "torch.nn.Tanh"), module.weights
    if not path.startswith("torch.") or (activation := _ACTIVATIONS.get(path.rpartition(".")[2])) is None:
        raise _refusal(f"the activation {path}")
    bias = weights["linear.bias"] if module.config.get("bias", True) else None

    def dense(x: Tensor) -> Tensor:
        out = activation(functional.linear(x, weights["linear.weight"], bias))
        if not module.config.get("use_residual"):
            return out
        return out + (x if x.shape == out.shape else functional.linear(x, weights["residual.weight"]))

    return dense


def _layer_norm(module: Module) -> Layer:
    weight, bias = module.weights["norm.weight"], module.weights["norm.bias"]
    return partial(functional.layer_norm, normalized_shape=weight.shape, weight=weight, bias=bias)


_LAYERS: dict[str, Callable[[Module], Layer]] = {
    "Dense": _dense,
    "LayerNorm": _layer_norm,
    "Normalize": lambda module: functional.normalize,
}


def _refusal(what: str) -> ModelError:
    return ModelError(
        f"this sentence-transformers model has {what}, which Pentode cannot run: pool what encode returns"
    )
