"""pentode generate"""

import io
import logging
import sys
from typing import Annotated, Any

from typer import Option

import pentode
from pentode.cli import job
from pentode.cli.options import (
    Adapter,
    Device,
    Dtype,
    GenerationConfig,
    ModelName,
    Quant,
    Revision,
    Texts,
    TokenizerName,
    load_arguments,
)

log = logging.getLogger("pentode")


def _option(default: str, help: str) -> Any:
    return Option(help=help, show_default=f"the model's, or {default}")


def generate(
    model: ModelName,
    texts: Texts = None,
    quant: Quant = None,
    device: Device = None,
    dtype: Dtype = None,
    tokenizer: TokenizerName = None,
    revision: Revision = None,
    adapter: Adapter = None,
    generation_config: GenerationConfig = None,
    max_new_tokens: Annotated[int | None, _option("256", help="Stop after this many tokens.")] = None,
    min_new_tokens: Annotated[
        int | None, _option("0", help="Forbid the end token until this many are written.")
    ] = None,
    num_beams: Annotated[int | None, _option("1", help="More than 1 for beam search.")] = None,
    length_penalty: Annotated[
        float | None, _option("1.0", help="Divide a beam's score by its length to this power.")
    ] = None,
    early_stopping: Annotated[bool | None, _option("no", help="Stop once enough beams have ended.")] = None,
    do_sample: Annotated[bool | None, _option("no", help="Sample, rather than take the likeliest token.")] = None,
    temperature: Annotated[float | None, _option("1.0", help="For sampling: divides the logits.")] = None,
    top_k: Annotated[int | None, _option("50", help="For sampling: keep this many tokens, or all if 0.")] = None,
    top_p: Annotated[float | None, _option("1.0", help="For sampling: keep tokens up to this probability.")] = None,
    repetition_penalty: Annotated[float | None, _option("1.0", help="Above 1, discourages repeated tokens.")] = None,
    no_repeat_ngram_size: Annotated[int | None, _option("0", help="Never repeat a run of this many tokens.")] = None,
    num_return_sequences: Annotated[int | None, _option("1", help="Answers for each input.")] = None,
    seed: Annotated[int | None, Option(help="For sampling: repeats a run.")] = None,
    skip_special_tokens: Annotated[bool, Option(help="Leave tokens such as <extra_id_0> out of the text.")] = True,
    input: job.Input = None,
    output: job.Output = None,
    column: job.Column = None,
    template: job.Prompt = None,
    output_column: job.OutputColumn = None,
    input_format: job.ReadAs = None,
    output_format: job.WriteAs = None,
    encoding: job.Encoding = None,
    header: job.Header = None,
    resume: job.Resume = False,
    overwrite: job.Overwrite = False,
    details: Annotated[bool, job.flag("--details", help="Also write each answer's score and finish reason.")] = False,
) -> None:
    """Print a model's answer to each text, one to a line, or answer each row of a file."""
    given = dict(locals())
    from pentode.runtime.engine.options import Options, checked_options  # PyTorch loads here, and not for --help

    # Checked before the model is downloaded.
    arguments = checked_options({name: given[name] for name in Options.__dataclass_fields__ if given[name] is not None})
    if not texts or job.first_given(given, [*job.JOB_FLAGS, "details"]):
        from pentode.jobs.tasks import Generate

        job.run_job(given, Generate(arguments, details, skip_special_tokens))
        return
    loaded = pentode.load(model, **load_arguments(given))
    answers = loaded.generate(texts, skip_special_tokens=skip_special_tokens, **arguments)

    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a terminal that lacks a character must not cost the answer
    for answer in answers:
        print(answer.text)
    if cut := [answer for answer in answers if answer.finish_reason == "length"]:
        log.warning("%d of %d answers stopped at --max-new-tokens %d", len(cut), len(answers), len(cut[0].ids))
