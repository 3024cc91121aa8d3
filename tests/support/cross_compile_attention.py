"""Compile the kernels of relative attention and the dense bias, for a card that need not be present.

Run as a script: Triton cannot compile in a process that has used its interpreter.
"""

import json
import sys

import torch
from cross_compile import OfflineBackend

from pentode import ops
from pentode.backends.cuda.compilers import specialize
from pentode.ops import attention, position


class Offline(OfflineBackend):
    def relauncher(self, launch, changing):
        self._gpu.load(specialize(launch)[0])
        return lambda tensors: None


def main(architecture):
    backend = Offline(architecture)
    attention.backend_for = position.backend_for = lambda device: backend
    table, mask = torch.ones(32, 2, requires_grad=True), torch.ones(1, 99, dtype=torch.bool)
    for dtype, size, bias, settings in [
        (torch.bfloat16, 128, table, {"key_mask": mask, "dropout_p": 0.1}),
        (torch.float32, 72, None, {"causal": True}),
    ]:
        q = torch.ones(1, 2, 99, size, dtype=dtype, requires_grad=True)
        ops.relative_attention(q, q, q, bias, **settings).sum().backward()
    ops.relative_position_bias(table, 99)
    print(json.dumps([(binary.entry, binary.shared_bytes) for binary in backend._gpu.binaries.values()]))


if __name__ == "__main__":
    main(int(sys.argv[1]))
