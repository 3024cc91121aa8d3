"""A T5 encoder for diffusers' pipelines, in place of transformers' T5EncoderModel and UMT5EncoderModel."""

import os
from pathlib import Path
from typing import NoReturn, Self

import torch
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel, T5Config, UMT5Config
from transformers.modeling_outputs import BaseModelOutput

from pentode.backends.select import backend_for, resolve_device
from pentode.core.errors import ArgumentError, ArgumentTypeError, ModelNotFoundError
from pentode.formats import FORMATS, named_format
from pentode.integrations.movable import MovableEncoder
from pentode.runtime.load import resolve_dtype
from pentode.runtime.models.checkpoint import Checkpoint
from pentode.runtime.models.families.t5 import require_t5
from pentode.runtime.opening import SAVED_ENCODER, open_checkpoint

__all__ = ["T5Encoder"]

_FILE_OPTIONS = {"low_cpu_mem_usage", "use_safetensors"}  # diffusers passes them, and they mean nothing for a GGUF
_CURE = "use transformers' own encoder for that"


class T5Encoder(PreTrainedModel):
    """Made by `T5Encoder.load`. For inference only."""

    def __init__(self, encoder: MovableEncoder) -> None:
        super().__init__(_transformers_config(encoder.checkpoint))
        self._encoder = encoder  # a child, since that is where diffusers looks for an offloading hook's device
        self.post_init()
        self.eval()

    @classmethod
    def load(
        cls,
        source: str | os.PathLike[str],
        *,
        device: str | torch.device | None = None,
        quant: str | None = None,
        dtype: torch.dtype | str | None = None,
        revision: str | None = None,
        adapter: str | os.PathLike[str] | None = None,
    ) -> Self:
        """The encoder of any checkpoint that `pentode.load` opens, whose arguments these are."""
        backend = backend_for(resolve_device(device))
        block_format, dtype = None if quant is None else named_format(quant, FORMATS), resolve_dtype(dtype, backend)
        opened = open_checkpoint(source, revision=revision, adapter=adapter)
        require_t5(opened.checkpoint.config, "T5Encoder", opened.checkpoint.where)
        return cls(MovableEncoder(opened, block_format, backend.device, dtype))

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        *,
        return_dict: bool | None = None,
        **options: object,
    ) -> BaseModelOutput | tuple[Tensor]:
        """The last hidden state. Only `attention_mask` hides a token: Flux and SD3 attend to their padding."""
        if asked := [name for name, value in options.items() if _is_set(value)]:
            raise ArgumentError(f"T5Encoder takes ids and gives the last hidden state, with no {asked[0]}: {_CURE}")
        if not isinstance(input_ids, Tensor) or input_ids.dim() != 2:
            raise ArgumentTypeError("input_ids must be a tensor of [batch, length]")
        if isinstance(attention_mask, Tensor) and not attention_mask.any(-1).all():
            # There is no right answer to give: transformers' own depends on its kind of attention.
            raise ArgumentError("attention_mask hides a whole prompt: leave at least its end token visible")
        if self._encoder.placement.requires_grad and torch.is_grad_enabled():
            raise ArgumentError(f"T5Encoder cannot be trained: call requires_grad_(False), or {_CURE}")
        encoded = self._encoder(input_ids, attention_mask)
        return (encoded,) if return_dict is False else BaseModelOutput(last_hidden_state=encoded)

    def save_pretrained(self, save_directory: str | os.PathLike[str]) -> None:
        """Write the weights as they are held, as a GGUF in the folder."""
        Path(save_directory).mkdir(parents=True, exist_ok=True)
        self._encoder.model().save(Path(save_directory, SAVED_ENCODER))

    @classmethod
    def from_pretrained(
        cls, folder: str | os.PathLike[str], *, dtype: torch.dtype | None = None, **options: object
    ) -> Self:
        """What `save_pretrained` wrote, on the CPU. This is how diffusers opens a saved pipeline's encoder."""
        if not (path := Path(folder, SAVED_ENCODER)).is_file():
            raise ModelNotFoundError(f"{folder} has no {SAVED_ENCODER}: open any other checkpoint with T5Encoder.load")
        if asked := [name for name, value in options.items() if _is_set(value) and name not in _FILE_OPTIONS]:
            raise ArgumentError(f"T5Encoder.from_pretrained has no {asked[0]}: use T5Encoder.load({str(path)!r}, ...)")
        return cls.load(path, device="cpu", dtype=dtype)

    def _refuse_editing(self, *args: object, **kwargs: object) -> NoReturn:
        raise ArgumentError(f"T5Encoder's weights cannot be read, replaced, resized or given adapters: {_CURE}")

    add_adapter = load_adapter = load_state_dict = _refuse_editing
    get_input_embeddings = set_input_embeddings = resize_token_embeddings = _refuse_editing


def _is_set(option: object) -> bool:
    return option is not None and option is not False


def _transformers_config(checkpoint: Checkpoint) -> PreTrainedConfig:
    config, kind = checkpoint.config, UMT5Config if checkpoint.has_bias_in_every_layer("encoder") else T5Config
    buckets, max_distance = require_t5(config, "T5Encoder", checkpoint.where)
    described = kind(
        vocab_size=config.vocabulary,
        d_model=config.width,
        d_kv=config.encoder.head_size,
        d_ff=config.encoder.feed_forward_width,
        num_layers=config.encoder.depth,
        num_heads=config.encoder.heads,
        relative_attention_num_buckets=buckets,
        relative_attention_max_distance=max_distance,
        layer_norm_epsilon=config.epsilon,
        feed_forward_proj=f"gated-{config.activation}" if checkpoint.is_gated else config.activation,
        is_encoder_decoder=False,
        pad_token_id=config.pad_token,
        eos_token_id=config.end_tokens[0],
    )
    described.dense_act_fn = config.activation  # it would read "gated-gelu" as the tanh form
    return described
