"""Linear steps, as cases for a `Rig`."""

import torch

from pentode.formula import activations, epilogues
from pentode.ir.plan import Linear, Norm
from support.rig import assert_close, whole_codes, with_twin

F32 = torch.float32
GATED_GELU = epilogues.activation(activations.gelu_tanh, gated=True)

# The matmuls of a T5 layer: whether there is a norm, and the epilogue.
ROLES = {"project": (True, epilogues.plain), "residual": (False, epilogues.add_residual), "gate": (True, GATED_GELU)}


def linear_case(size, stored_as, role, precision=F32, x_dtype=F32, out_dtype=F32, whole=False, fine_input=False):
    (rows, n, k), (normalizes, epilogue) = size, ROLES.get(role, (True, role))

    def case(rig):
        x = rig.rows(whole_codes(rows, k, rig.random) if whole else rig.normal(rows, k, scale=3), x_dtype)
        weight = rig.matrix(rig.normal(n, k, scale=k**-0.5), stored_as)
        norm_weight = rig.normal(k // 2).sign().repeat_interleave(2) * 2 if whole else rig.normal(k)
        norm = Norm(rig.place(norm_weight), 0.1) if normalizes else None
        width = n // 2 if epilogues.is_gated(epilogue) else n
        adds = epilogues.reads_residual(epilogue)
        out = rig.rows(rig.normal(rows, width)) if adds else rig.output(rows, width, out_dtype)
        rig.run(Linear(x, weight, out, norm, epilogue, precision, fine_input))
        return [out]

    return case


def post_norm_case(size, stored_as, precision=F32, gated=False, fine_input=False):
    """Matmuls with a bias: one after a LayerNorm, whose result it keeps, and one that adds to a residual."""
    rows, n, k = size
    epilogue = GATED_GELU if gated else epilogues.activation(activations.gelu, gated=False)

    def case(rig):
        x, normed = rig.rows(rig.normal(rows, k, scale=3) + rig.normal(rows, 1, scale=9)), rig.output(rows, k)
        weight, bias = rig.matrix(rig.normal(n, k, scale=k**-0.5), stored_as), rig.place(rig.normal(n))
        hidden, residual = rig.output(rows, n // 2 if gated else n, precision), rig.rows(rig.normal(rows, n))
        rig.run(
            Linear(x, weight, hidden, rig.layer_norm(k), epilogue, precision, fine_input, bias=bias, normed=normed),
            Linear(normed, weight, residual, None, epilogues.add_residual, precision, fine_input, bias=bias),
        )
        return [normed, hidden, residual]

    return case


def check_post_norm(backend, case, tolerance):
    """The normalized input is float32's to the last bits, however the matmuls round."""
    for (got, wanted), allowed in zip(with_twin(backend, case), (1e-5, tolerance, tolerance), strict=True):
        assert_close(got, wanted, allowed)


def check(backend, case, tolerance, seed=0):
    for got, wanted in with_twin(backend, case, seed):
        assert_close(got, wanted, tolerance)
