"""A whole model that is given labels: the loss comes from the fused head, and the logits only if they are read."""

import inspect
import sys
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch.nn.functional import cross_entropy, linear

from pentode.core.facts import FLOATS
from pentode.core.torch_private import constant_when_compiled
from pentode.integrations.accelerated.bypass import Forward, matmul_dtype, weight_of
from pentode.integrations.accelerated.logits import deferred_logits
from pentode.integrations.accelerated.notices import say_once
from pentode.integrations.accelerated.stack import without_default_cache
from pentode.kernels.call import is_watched
from pentode.ops.head_loss import head_loss
from pentode.ops.labels import IGNORED
from pentode.ops.packed import PackedTensor

SMOOTHING = "_pentode_label_smoothing"  # the attribute of a model


def forward(model: Any, stock: Forward, labels: Any = None, **given: Any) -> Any:
    if labels is None:
        if model.training and torch.is_grad_enabled():
            say_once(model, "the loss, as no labels are given. For label smoothing, ask accelerate and not the trainer")
        return stock(model, **given)
    given, smoothing = without_default_cache(given), getattr(model, SMOOTHING, None)
    # A trainer that smooths divides by this. The stock model ignores it.
    items = None if smoothing is None else given.get("num_items_in_batch")
    if (weight := weight_of(model.lm_head)) is None or isinstance(weight, PackedTensor) or weight.dtype not in FLOATS:
        say_once(model, "the head is not a plain linear layer of float32 or less, so the loss needs all the logits")
        output = stock(model, labels=labels, **given)
        return output if smoothing is None else _smoothed(output, labels, smoothing, items)

    if given.get("decoder_input_ids") is None and given.get("decoder_inputs_embeds") is None:
        given = given | {"decoder_input_ids": model._shift_right(labels)}
    source = sys.modules[stock.__module__]
    headless, scaling_flag = _inspect_family(stock.__module__)
    # The model with no head has the same modules, and takes the same arguments.
    results = dict(getattr(source, headless).forward(model, **given | {"return_dict": True}).items())
    hidden = results.pop("last_hidden_state")
    if scaling_flag and getattr(model.config, scaling_flag):
        hidden = hidden * model.model_dim**-0.5

    loss, logits = _loss_and_logits(hidden, weight, labels, smoothing or 0.0)
    loss = _share_of_batch(loss, labels, items)
    output = source.Seq2SeqLMOutput(loss=loss, logits=logits, **results)
    as_dict = model.config.return_dict if given.get("return_dict") is None else given["return_dict"]
    return output if as_dict else (loss, logits, *results.values())


@constant_when_compiled
def _inspect_family(source: str) -> tuple[str, str | None]:
    """The class with no head, and the config's flag for scaling the head's input: it varies by family and release."""
    family = source.rpartition("modeling_")[2].upper()
    stock = inspect.unwrap(getattr(sys.modules[source], f"{family}ForConditionalGeneration").forward)
    flags = (flag for flag in ("scale_decoder_outputs", "tie_word_embeddings") if flag in stock.__code__.co_names)
    return f"{family}Model", next(flags, None)


def _smoothed(output: Any, labels: Tensor, smoothing: float, items: Tensor | int | None) -> Any:
    loss = _share_of_batch(_plain_loss(output[1], labels, smoothing), labels, items)
    if isinstance(output, tuple):
        return loss, *output[1:]
    output.loss = loss
    return output


def _share_of_batch(mean: Tensor, labels: Tensor, items: Tensor | int | None) -> Tensor:
    """Of the mean loss over `items` labels, which are those of all the calls whose gradients a trainer adds up."""
    if items is None:
        return mean
    count = (labels != IGNORED).sum().to(mean.device)
    return torch.where(count > 0, mean, 0) * (count / torch.as_tensor(items, device=mean.device).reshape(()))


def _plain_loss(logits: Tensor, labels: Tensor, smoothing: float) -> Tensor:
    rows = logits.flatten(0, -2).to(torch.promote_types(logits.dtype, torch.float32))
    return cross_entropy(rows, labels.to(logits.device).flatten(), label_smoothing=smoothing)


def _loss_and_logits(hidden: Tensor, weight: Tensor, labels: Tensor, smoothing: float) -> tuple[Tensor, Tensor]:
    hidden = hidden.to(weight.device, matmul_dtype(weight.dtype, weight.device))
    rows, labels = hidden.flatten(0, -2), labels.to(hidden.device).flatten()
    if not is_compiling() and 2 * len(rows) <= weight.shape[1]:
        # So few logits take less memory and time than the copy of the head that would defer them.
        logits = linear(hidden, weight)
        return _plain_loss(logits, labels, smoothing), logits
    loss = head_loss(rows, weight, labels, smoothing)
    if is_compiling() or is_watched([hidden, weight]) or (hidden.is_cuda and torch.cuda.is_current_stream_capturing()):
        return loss, linear(hidden, weight)  # a graph cannot defer them, but a compiler drops them if they are unused
    return loss, deferred_logits(hidden, weight)
