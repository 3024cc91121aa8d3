from support.processes import serve
from support.scenarios import checkpoints, steps

serve([*steps.SCENARIOS, *checkpoints.SCENARIOS])
