"""pentode encode"""

from pathlib import Path
from typing import Annotated, Any

from typer import Option

from pentode.cli import job
from pentode.cli.flags import with_flags
from pentode.cli.options import LANGUAGE_FLAGS, MODEL_FLAGS, MaxInputTokens, ModelName, Texts, languages, load_arguments
from pentode.core.errors import ArgumentError
from pentode.runtime.files.output import require_writable, whole_file


@with_flags(MODEL_FLAGS, LANGUAGE_FLAGS, job.FLAGS)
def encode(
    model: ModelName,
    texts: Texts = None,
    output: Annotated[
        Path | None, Option(metavar="FILE", help="For texts, .safetensors or .npy. For a job, .npy or a table.")
    ] = None,
    max_input_tokens: MaxInputTokens = None,
    pooling: Annotated[
        str | None, job.flag(help="mean, first, last or max, in place of the model's own pooling or the mean.")
    ] = None,
    normalize: Annotated[
        bool | None, job.flag(help="Scale each vector to length 1.", show_default="the model's")
    ] = None,
    **flags: Any,
) -> None:
    """Write the encoder's output for each text, padded with zeros, or one pooled vector for each row of a file.

    A sentence-transformers model always gives its own vectors.
    """
    given = flags | locals()
    if not texts or pooling or normalize is not None:
        from pentode.jobs.tasks.encode import Encode  # PyTorch loads here, and not for --help

        job.run_job(
            given,
            Encode(pooling, normalize, max_input_tokens=max_input_tokens, **languages(flags)),
            [job.prompt(flags)],
        )
        return
    if misplaced := job.first_given(
        given, [x for x in (*job.FLAGS, "max_input_tokens") if x not in ("output", "overwrite")]
    ):
        raise ArgumentError(f"{misplaced} is for jobs: leave out the texts, or give --pooling for one vector each")
    if output is None:
        raise ArgumentError("encode needs somewhere to write: give a .safetensors or .npy file as --output")
    if (suffix := output.suffix.lower()) not in (".safetensors", ".npy"):
        raise ArgumentError(f"--output must end in .safetensors or .npy, but is {output}")
    require_writable(output, flags["overwrite"])
    import numpy as np  # these load here, and not for --help
    import safetensors.torch
    import torch

    from pentode.jobs.loading import Loading
    from pentode.runtime.model import Model

    loading = Loading(model, **load_arguments(given))
    opened = loading.open()
    loaded = Model(*loading.parts(opened))
    embeddings = (loaded.embed if opened.assets.sentence_modules else loaded.encode)(texts, **languages(flags)).cpu()
    with whole_file(output) as file:
        if suffix == ".npy":
            np.save(file, (embeddings.float() if embeddings.dtype == torch.bfloat16 else embeddings).numpy())
        else:
            lengths = torch.tensor([len(loaded.tokenize(text, **languages(flags))) for text in texts])
            file.write(safetensors.torch.save({"embeddings": embeddings, "lengths": lengths}))
