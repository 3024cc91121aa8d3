"""The share of a job's time that is not the model's: the whole job, beside its windows already tokenized.

The rows are those of batching.py, in flan-t5-base's shapes with random weights and q8_0. Every answer has their mean
length.
"""

import argparse
import json
import tempfile
from pathlib import Path
from types import SimpleNamespace

from batching import texts
from gpu import random_flan_t5
from workloads import MODEL, print_table, time_in_turns

import pentode
from pentode.jobs.columns import input_template
from pentode.jobs.job import Destination, Job
from pentode.jobs.source import Source
from pentode.jobs.tasks.generate import Generate
from pentode.jobs.team import Team
from pentode.runtime.files.assets import Assets

OPTIONS = {"min_new_tokens": 39, "max_new_tokens": 39, "seed": 0}


def runners(model, source, output):
    windows = []

    class Recording(Generate):
        def run(self, model, prepared):
            windows.append(prepared)
            return super().run(model, prepared)

    opened, task = SimpleNamespace(assets=Assets()), Generate(OPTIONS).resolved(Assets())
    loading = SimpleNamespace(open=lambda: opened, load=lambda _: model, identity=lambda _: {})  # it is not timed
    job = Job(loading, Recording(OPTIONS), [input_template(None, None)], Source(source), Destination(output))

    def whole():
        windows.clear()
        output.unlink(missing_ok=True)
        job._lead(Team())

    return {"the job": whole, "the model alone": lambda: [task.run(model, rows) for rows in windows]}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--tokenizer", default=MODEL)
    parser.add_argument("--rows", type=int, nargs="+", default=[2000, 20000])
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        random_flan_t5(folder := Path(name), device=options.device)
        model = pentode.load(folder, device=options.device, quant="q8_0", tokenizer=options.tokenizer)
        source, output = folder / "in.jsonl", folder / "out.jsonl"
        for rows in options.rows:
            source.write_text("".join(f"{json.dumps({'id': i, 'text': x})}\n" for i, x in enumerate(texts(rows))))
            times = time_in_turns(runners(model, source, output), options.rounds)
            assert [json.loads(line)["output"] is None for line in output.open()] == [False] * rows
            share = 1 - times["the model alone"].median / times["the job"].median
            print_table(f"{rows} rows: {share:.1%} outside the model", times, "the job")


if __name__ == "__main__":
    main()
