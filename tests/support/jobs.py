"""Rows for batch jobs. As a script it is the command line, in which the process of DOOMED_RANK is killed once."""

import itertools
import json
import os
import signal
from pathlib import Path

from pentode.jobs.tasks.task import Task

SAMPLING = "--do-sample", "--max-new-tokens", "6"


def texts(count):
    return [" ".join(f"w{3 + (7 * row + 13 * word) % 89}" for word in range(1 + row % 5)) for row in range(count)]


def write_rows(name, count):
    Path(name).write_text("".join(json.dumps({"id": i, "text": x}) + "\n" for i, x in enumerate(texts(count))))


def read_rows(name):
    return [json.loads(line) for line in Path(name).read_text("utf-8").splitlines()]


def interrupted(window, action):
    """`Task.run`, which first calls `action` when it meets that window. By then, all but the last are written."""
    run, windows = Task.run, itertools.count(1)

    def instead(*arguments):
        if next(windows) == window:
            action()
        return run(*arguments)

    return instead


if __name__ == "__main__":
    from pentode.cli import main
    from pentode.jobs import worker

    worker._CPU_ROWS = 8, 8  # so that every process meets many windows
    if os.environ.get("RANK", "0") == os.environ["DOOMED_RANK"]:
        if os.environ.get("TORCHELASTIC_RESTART_COUNT", "0") == "0":
            Task.run = interrupted(3, lambda: os.kill(os.getpid(), signal.SIGKILL))
        else:
            Task.run = interrupted(1, Path("revived").touch)
    main()
