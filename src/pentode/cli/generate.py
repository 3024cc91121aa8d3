"""pentode generate"""

import io
import logging
import sys
from dataclasses import asdict
from typing import Annotated

from typer import Option

import pentode
from pentode.cli import job
from pentode.cli.options import Device, Dtype, ModelName, Quant, Texts, TokenizerName

log = logging.getLogger("pentode")


def generate(
    model: ModelName,
    texts: Texts = None,
    quant: Quant = None,
    device: Device = None,
    dtype: Dtype = None,
    tokenizer: TokenizerName = None,
    max_new_tokens: Annotated[int, Option(help="Stop after this many tokens.")] = 256,
    min_new_tokens: Annotated[int, Option(help="Forbid the end token until this many are written.")] = 0,
    num_beams: Annotated[int, Option(help="More than 1 for beam search.")] = 1,
    length_penalty: Annotated[float, Option(help="A beam's score is divided by its length to this power.")] = 1.0,
    early_stopping: Annotated[bool, Option("--early-stopping", help="Stop once enough beams have ended.")] = False,
    do_sample: Annotated[bool, Option("--do-sample", help="Sample, rather than take the likeliest token.")] = False,
    temperature: Annotated[float, Option(help="For sampling: divides the logits.")] = 1.0,
    top_k: Annotated[int, Option(help="For sampling: keep this many tokens, or all if 0.")] = 50,
    top_p: Annotated[float, Option(help="For sampling: keep the likeliest tokens up to this probability.")] = 1.0,
    repetition_penalty: Annotated[float, Option(help="Above 1, discourages tokens already written.")] = 1.0,
    no_repeat_ngram_size: Annotated[int, Option(help="Never repeat a run of this many tokens.")] = 0,
    num_return_sequences: Annotated[int, Option(help="Answers for each input.")] = 1,
    seed: Annotated[int | None, Option(help="For sampling: repeats a run.")] = None,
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
    given = locals()
    from pentode.generation.options import Options  # PyTorch loads here, and not for --help

    # Checked before the model is downloaded.
    options = Options(**{name: given[name] for name in Options.__dataclass_fields__})
    if not do_sample and (temperature, top_k, top_p) != (Options.temperature, Options.top_k, Options.top_p):
        log.warning("--temperature, --top-k and --top-p have no effect without --do-sample")
    if not texts or job.first_given(given, [*job.JOB_FLAGS, "details"]):
        from pentode.jobs.tasks import Generate

        job.run_job(given, Generate(options, details))
        return
    loaded = pentode.load(model, device=device, quant=quant, dtype=dtype, tokenizer=tokenizer)
    answers = loaded.generate(texts, **asdict(options))

    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a terminal that lacks a character must not cost the answer
    for answer in answers:
        print(answer.text)
    if unfinished := sum(answer.finish_reason == "length" for answer in answers):
        log.warning("%d of %d answers stopped at --max-new-tokens %d", unfinished, len(answers), max_new_tokens)
