"""A batch job's peak memory against its number of rows, and what a row costs outside the model. Linux only."""

import argparse
import csv
import json
import random
import subprocess
import sys
import tempfile
from pathlib import Path

# Outside the model: all of the side thread's time, and the main thread's in counting and hashing the input.
MEASURED = """
import atexit, json, os, time
from pentode.cli import main
os.environ["TOKENIZERS_PARALLELISM"] = "false"  # so that its time is this thread's
from pentode.runtime.files.tokenizer import Tokenizer
from pentode.jobs import coordinator, job, journal, source, tasks

spent = {"model": 0.0, "tokenizer": 0.0, "rest": 0.0}

def timed(owner, name, account, clock):
    inner = getattr(owner, name)
    def outer(*arguments):
        start = clock()
        try:
            return inner(*arguments)
        finally:
            spent[account] += clock() - start
    setattr(owner, name, outer)

timed(tasks.Task, "run", "model", time.perf_counter)
for owner, name in [(source.Source, "_table"), (job, "digest"),
                    (coordinator.Coordinator, "take"), (coordinator.Coordinator, "give"),
                    (tasks.Task, "prepare"), (tasks.Generate, "finish"), (journal.FileJournal, "publish")]:
    timed(owner, name, "rest", time.thread_time)
for name in ("encode_many", "decode_many"):
    timed(Tokenizer, name, "tokenizer", time.thread_time)

@atexit.register
def report():
    peak = next(int(line.split()[1]) for line in open("/proc/self/status") if line.startswith("VmHWM"))
    print(json.dumps(spent | {"peak": peak / 1024}))

main()
"""


def write_input(path, count, words):
    choices = random.Random(0)
    rows = [{"id": i, "text": " ".join(choices.choices(words, k=choices.randint(4, 40)))} for i in range(count)]
    if path.suffix == ".parquet":
        import pyarrow.parquet

        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path)
    elif path.suffix == ".csv":
        with path.open("w", newline="") as file:
            csv.writer(file).writerows([["id", "text"], *(row.values() for row in rows)])
    else:
        path.write_text("".join(f"{json.dumps(row)}\n" for row in rows))


def tiny_model(folder):
    """The tests' own, whose memory hides nothing."""
    sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
    from support.checkpoints import add_word_tokenizer, copy_of_tiny

    return add_word_tokenizer(copy_of_tiny(folder))


def main():
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to `pentode generate`.")
    parser.add_argument("--model", help="a tiny one unless given")
    parser.add_argument("--rows", type=int, nargs="+", default=[10_000, 100_000])
    parser.add_argument("--formats", nargs="+", default=["jsonl", "csv", "parquet"])
    arguments, flags = parser.parse_known_args()
    prose = Path(__file__).with_name("calibration.txt").read_text("utf-8").split()
    words = prose if arguments.model else [f"w{i}" for i in range(3, 92)]
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        model = arguments.model or tiny_model(folder)

        def measure(kind, count):
            write_input(source := folder / f"in.{kind}", count, words)
            files = "--input", source, "--output", folder / f"out.{kind}", "--overwrite"
            command = [sys.executable, "-c", MEASURED, "generate", model, *files, "--max-new-tokens", "8", *flags]
            return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)

        measure("jsonl", 100)  # compiling takes memory too
        print(
            "| Format | Rows | Peak MiB | Model, us a row | The rest | Of that, the tokenizer |\n" + "| --- " * 6 + "|"
        )
        for kind in arguments.formats:
            for count in arguments.rows:
                result = measure(kind, count)
                costs = " | ".join(f"{1e6 * result[part] / count:,.0f}" for part in ("model", "rest", "tokenizer"))
                print(f"| {kind} | {count:,} | {result['peak']:.0f} | {costs} |", flush=True)


if __name__ == "__main__":
    main()
