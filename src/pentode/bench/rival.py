"""The same model in transformers."""

import os
from typing import Any

import torch
from torch.nn.utils.rnn import pad_sequence

from pentode.bench.timing import Runner
from pentode.bench.workloads import Workload
from pentode.core.errors import ModelError, first_line
from pentode.runtime.files.gguf import is_gguf
from pentode.runtime.files.source import local_file
from pentode.runtime.models.spec import Config

RIVAL = "transformers"


def load_rival(source: str, has_decoder: bool, device: torch.device, dtype: torch.dtype) -> Any:
    """Raises a ModelError that says why there is none."""
    try:
        import transformers
    except ImportError:
        raise ModelError("transformers is not installed") from None
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    options: dict[str, Any] = {"dtype": dtype, "trust_remote_code": False, "output_loading_info": True}
    if path := local_file(source):
        if not is_gguf(path):
            raise ModelError("transformers does not load a lone file of weights")
        source, options["gguf_file"] = str(path.parent), path.name
    try:
        loader = transformers.AutoModelForSeq2SeqLM if has_decoder else transformers.AutoModelForTextEncoding
        model, found = loader.from_pretrained(os.path.expanduser(source), **options)
        model.to(device)
    except Exception as error:  # it has no one kind for a checkpoint that it cannot use
        raise ModelError(f"transformers cannot load it ({first_line(error)})") from None
    if found["missing_keys"]:
        raise ModelError(f"transformers cannot load it (it finds no {min(found['missing_keys'])})")
    return model


def rival_runner(model: Any, work: Workload, config: Config) -> Runner:
    """It returns what `pentode_runner`'s does. Decoding is greedy, whatever the checkpoint's own defaults."""
    from transformers import GenerationConfig

    sources = [torch.tensor(source, device=model.device) for source in work.sources]
    ids, mask = (pad_sequence(rows, batch_first=True) for rows in (sources, [*map(torch.ones_like, sources)]))
    if not work.new_tokens:
        return torch.no_grad()(lambda: model.get_encoder()(input_ids=ids, attention_mask=mask).last_hidden_state)
    model.generation_config = GenerationConfig(
        decoder_start_token_id=config.start_token, eos_token_id=[*config.end_tokens], pad_token_id=config.end_tokens[0]
    )
    lengths = {"min_new_tokens": work.new_tokens, "max_new_tokens": work.new_tokens}
    return lambda: model.generate(input_ids=ids, attention_mask=mask, **lengths)[:, 1:].tolist()
