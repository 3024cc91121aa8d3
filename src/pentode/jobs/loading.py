"""A job's model: the arguments that load it, and how to tell that it is still the same."""

import hashlib
import json
import os
import zlib
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from pentode.backends.select import backend_for, resolve_device
from pentode.core.errors import PentodeError
from pentode.core.facts import dtype_name
from pentode.formats import FORMATS, WritableFormat, named_format
from pentode.runtime.files import peft_adapter
from pentode.runtime.files.assets import Assets
from pentode.runtime.files.locate import FILE_SUFFIXES, hub_name
from pentode.runtime.files.pages import page_out
from pentode.runtime.files.source import Folder
from pentode.runtime.files.stored import Float8, Merged, Stored, data_of
from pentode.runtime.frontend import Frontend
from pentode.runtime.load import network_of, resolve_dtype
from pentode.runtime.models.checkpoint import Checkpoint
from pentode.runtime.models.families.t5 import T5
from pentode.runtime.models.transformer import Transformer
from pentode.runtime.opening import Opened, open_checkpoint


@dataclass(frozen=True)
class Loading:
    """The arguments of `load`."""

    source: str
    device: str | None = None
    quant: str | None = None
    dtype: str | None = None
    tokenizer: str | None = None
    revision: str | None = None
    adapter: str | None = None
    generation_config: dict[str, Any] | None = None

    def open(self) -> Opened:
        self._placement()  # a mistake there is refused before the download
        return open_checkpoint(
            self.source,
            self.tokenizer,
            revision=self.revision,
            adapter=self.adapter,
            generation_config=self.generation_config,
        )

    def load(self, opened: Opened) -> Frontend:
        return Frontend(*self.parts(opened))

    def parts(self, opened: Opened) -> tuple[Transformer, Assets, torch.dtype]:
        """Of a Frontend, or of a Model."""
        device, quant, dtype = self._placement()
        return network_of(opened.checkpoint, backend_for(device), quant, dtype), opened.assets, dtype

    def identity(self, opened: Opened) -> dict[str, Any]:
        """What decides its answers, wherever its files lie."""
        tokenizer, (_, quant, dtype) = opened.assets.tokenizer, self._placement()
        return {
            "the model": _digest(opened.checkpoint),
            "the tokenizer": tokenizer and tokenizer.digest(),
            "--quant": quant and quant.name,
            "--dtype": dtype_name(dtype),
        }

    def versions(self) -> list[object]:
        """They change when one of its files does. This reads no weights."""
        names = [(self.source, self.revision), (self.tokenizer, None), (self.adapter, None)]
        return [version for name, revision in names if name for version in _versions(name, revision)]

    def _placement(self) -> tuple[torch.device, WritableFormat | None, torch.dtype]:
        quant, device = None if self.quant is None else named_format(self.quant, FORMATS), resolve_device(self.device)
        return device, quant, resolve_dtype(self.dtype, backend_for(device))


def _digest(checkpoint: Checkpoint) -> str:
    """Resume records hold it, so what goes into it must stay as it is."""
    summary = hashlib.sha256(json.dumps(_facts(checkpoint), sort_keys=True).encode())
    for name, stored in sorted(checkpoint.tensors.items()):
        summary.update(f"{name} {_checksums(stored)}".encode())
    return summary.hexdigest()


def _facts(checkpoint: Checkpoint) -> dict[str, Any]:
    config, ends = checkpoint.config, checkpoint.config.end_tokens
    names = ["vocabulary", "width", "epsilon", "activation", "tied", "scales_output", "start_token", "pad_token"]
    names += ["labels", "problem_type"] * checkpoint.has_classifier
    facts = {name: getattr(config, name) for name in names} | {"end_token": ends if ends[1:] else ends[0]}
    if config.family is not T5:
        return facts | config.as_fields()
    facts |= config.encoder._asdict() | config.positions._asdict()
    facts["encoder_layers"], facts["decoder_layers"] = facts.pop("depth"), config.decoder.depth
    return facts


def _checksums(stored: Stored) -> str:
    if isinstance(stored, Merged):
        parts = stored.base, stored.up, stored.down, stored.magnitudes
        return " ".join(_checksums(part) for part in parts if part is not None)
    data = data_of(stored).detach().contiguous()
    checksum = zlib.crc32(data.view(-1).view(torch.uint8).numpy().data)
    page_out(data)
    return f"{checksum} {stored.scale if isinstance(stored, Float8) else 1}"


def _versions(name: str, revision: str | None, follows_base: bool = True) -> Iterator[object]:
    """A commit, or each file's size and time. A driver may be unable to reach the model that its workers will load."""
    with suppress(PentodeError, OSError):
        if on_hub := hub_name(name):
            from pentode.runtime.files.hub import Hub  # whose client a local model need not wait for

            yield (hub := Hub(on_hub[0], revision)).commit
            folder = hub.subfolder(on_hub[1])
        else:
            path = Path(os.path.expanduser(name))
            folder = Folder(parent := path if path.is_dir() else path.parent)
            files = [*parent.glob("*"), *parent.glob("*/*")] if path.is_dir() else [path, *parent.glob("*.json")]
            for file in sorted(
                x for x in files if x == path or x.name.lower().endswith((*FILE_SUFFIXES, "merges.txt"))
            ):
                yield file.name, (stat := file.stat()).st_size, stat.st_mtime_ns, stat.st_ino
        adapter = folder.settings(peft_adapter.CONFIG) if follows_base else {}
        if base := adapter.get("base_model_name_or_path"):
            yield from _versions(str(base), adapter.get("revision"), follows_base=False)
