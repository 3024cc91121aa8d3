"""Fine-tune a T5 on a JSONL file, and write a quantized GGUF that `pentode generate` runs.

    pip install 'transformers[torch]'
    python examples/finetune.py examples/dates.jsonl dates.gguf
    pentode generate dates.gguf "ISO date: 9 March 2031"

Each line of the file is like {"input": "ISO date: 4 July 1976", "target": "1976-07-04"}.
For several GPUs, put `torchrun --nproc-per-node gpu` in the place of `python`.
"""

import argparse
import json
import math
import os
import shlex
import sys
import tempfile
from pathlib import Path

import torch
import transformers

import pentode


def main():
    args = parse_arguments()
    rows = read_rows(args.data)
    try:
        model = transformers.AutoModelForSeq2SeqLM.from_pretrained(args.model, dtype=torch.float32)
        tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
    except (OSError, ValueError) as error:
        fail(f"cannot load {args.model}: {str(error).splitlines()[0]}")
    examples = tokenized(rows, tokenizer)

    pentode.accelerate(model)  # fused attention, norms and loss
    pentode.qat.prepare(model, args.quant)  # train through the rounding that the file will hold
    optimizer = pentode.optim.Adafactor(model.parameters(), lr=args.lr, relative_step=False, scale_parameter=False)

    rows_a_step = args.batch_size * int(os.environ.get("WORLD_SIZE", 1))
    has_gpu = torch.cuda.is_available()
    with tempfile.TemporaryDirectory() as scratch:
        settings = transformers.Seq2SeqTrainingArguments(
            output_dir=scratch,
            max_steps=args.steps or max(100, 3 * len(examples) // rows_a_step),
            per_device_train_batch_size=args.batch_size,
            use_cpu=not has_gpu,
            bf16=has_gpu and torch.cuda.is_bf16_supported(including_emulation=False),  # T5 overflows in float16
            ddp_find_unused_parameters=False,
            logging_steps=0.1,
            save_strategy="no",
            report_to="none",
        )
        trainer = transformers.Seq2SeqTrainer(
            model,
            settings,
            data_collator=transformers.DataCollatorForSeq2Seq(tokenizer, pad_to_multiple_of=16 if has_gpu else None),
            train_dataset=examples,
            optimizers=(optimizer, None),
        )
        trainer.train()

    pentode.qat.export(model, args.output, tokenizer=tokenizer)
    if trainer.is_world_process_zero():
        command = ["pentode", "generate", str(args.output), next(iter(rows.values()))["input"]]
        print(f"Wrote {args.output}. Try: {shlex.join(command)}")
    trainer.accelerator.end_training()


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.error = fail
    add = parser.add_argument
    add("data", type=Path, help="the JSONL file")
    add("output", type=Path, help="the GGUF to write")
    add("--model", default="google/flan-t5-small", help="a hub id or a folder (default: %(default)s)")
    add("--quant", default="q4_0", type=str.lower, choices=["q4_0", "q8_0"], help="(default: %(default)s)")
    add("--steps", type=int, help="(default: three passes over the rows, and at least 100)")
    add("--batch-size", type=int, default=8, help="rows a step in each process (default: %(default)s)")
    add("--lr", type=float, default=1e-3, help="the first step's, from which it falls to 0 (default: %(default)s)")
    add("--overwrite", action="store_true", help="replace the output if it exists")
    args = parser.parse_args()

    for option, value in {"--steps": args.steps, "--batch-size": args.batch_size, "--lr": args.lr}.items():
        if value is not None and not 0 < value < math.inf:
            fail(f"{option} must be above 0, not {value}")
    if args.output.suffix != ".gguf" or args.output.is_dir():
        fail(f"the output must be a file whose name ends in .gguf, not {args.output}")
    if not (args.output.parent.is_dir() and os.access(args.output.parent, os.W_OK)):
        fail(f"cannot write {args.output}: its folder is missing or read-only")
    if args.output.exists() and not args.overwrite:
        fail(f"{args.output} exists: pass --overwrite to replace it")
    return args


def read_rows(path):
    """By their places in the file."""
    try:
        lines = path.read_bytes().splitlines()
    except OSError as error:
        fail(f"cannot read {path}: {error.strerror}")
    rows = {}
    for number, line in enumerate(lines, 1):
        place = f"{path}, line {number}"
        try:
            if text := line.decode("utf-8-sig").strip():
                rows[place] = checked(json.loads(text), place)
        except UnicodeError:
            fail(f"{place}: this is not UTF-8 text")
        except json.JSONDecodeError as error:
            fail(f"{place}: each line must be one JSON object ({error.msg}: column {error.colno})")
    return rows or fail(f"{path} has no rows")


def checked(row, place):
    for key in ("input", "target"):
        if not isinstance(row, dict) or key not in row:
            fail(f'{place}: there is no "{key}": a row is like {{"input": "...", "target": "..."}}')
        if not isinstance(row[key], str) or not row[key].encode().strip():  # half a surrogate pair fails to encode
            fail(f'{place}: "{key}" must be some text in quotes, not {json.dumps(row[key]):.40}')
    return row


def tokenized(rows, tokenizer):
    """Whole, however long. T5 has no tokens for braces or for many alphabets, and could not learn to write them."""
    examples = {place: tokenizer(row["input"], text_target=row["target"]) for place, row in rows.items()}
    if lossy := [place for place, example in examples.items() if tokenizer.unk_token_id in example["labels"]]:
        seen = tokenizer.decode(examples[lossy[0]]["labels"][:-1])
        problem = f"{lossy[0]}: the tokenizer lacks characters of the target, and reads {seen!r:.80}"
        if len(lossy) == len(rows):
            fail(f"{problem}. So it is with every row: give a --model whose tokenizer has them, such as a ByT5")
        print(f"warning: {problem}. So it is with {len(lossy)} of {len(rows)} rows", file=sys.stderr)
    return list(examples.values())


def fail(message):
    print(f"error: {message}", file=sys.stderr)
    sys.exit(2)


if __name__ == "__main__":
    try:
        main()
    except pentode.PentodeError as error:
        fail(error)
