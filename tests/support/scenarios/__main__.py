from support import collector  # noqa: F401
from support.processes import serve
from support.scenarios import checkpoints, steps, t5

if __name__ == "__main__":
    serve([*steps.SCENARIOS, *t5.SCENARIOS, *checkpoints.SCENARIOS], checkpoints.EXHAUSTIVE)
