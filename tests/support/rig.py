"""Build the same step for a backend and for its twin, run both, and compare."""

from dataclasses import make_dataclass, replace

import torch

from pentode.ir.plan import Norm, Spans
from pentode.ir.slots import Field, Slots
from support.backends import TWIN
from support.formats import READ_ONLY, random_blocks

SENTINEL = -77.0
_BORDER = 16


class Rig:
    """Makes seeded operands on one backend."""

    def __init__(self, backend, seed):
        self.backend, self.random = backend, torch.Generator().manual_seed(seed)
        self._frames = []

    def place(self, tensor, dtype=None):
        return tensor.to(self.backend.device, dtype, copy=True)

    def normal(self, *shape, scale=1.0):
        return torch.randn(shape, generator=self.random) * scale

    def integers(self, low, high, *shape):
        return torch.randint(low, high, shape, generator=self.random, dtype=torch.int32)

    def rows(self, values, dtype=torch.float32):
        """A strided buffer inside a frame of sentinels, which `run` checks."""
        frame = self.place(torch.full((len(values) + 2, values.shape[1] + 2 * _BORDER), SENTINEL), dtype)
        inside = frame[1:-1, _BORDER:-_BORDER]
        inside.copy_(values)
        self._frames.append(frame)
        return inside

    def output(self, rows, columns, dtype=torch.float32):
        return self.rows(torch.full((rows, columns), torch.nan), dtype)

    def matrix(self, values, stored_as):
        """In a format that cannot be written, other values of the same size."""
        if stored_as in READ_ONLY:
            data = random_blocks(stored_as, *values.shape, float(values.std()), self.random)
        else:
            data = TWIN.encode(values, stored_as)
        matrix = self.backend.lay_out(self.place(data), stored_as)
        if (
            matrix.data.is_cuda and matrix.is_packed
        ):  # compute-sanitizer counts all 16 bytes of a copy that is cut short
            return replace(
                matrix, data=torch.nn.functional.pad(matrix.data, (0, -len(matrix.data) % 16))[: len(matrix.data)]
            )
        return matrix

    def layer_norm(self, columns, epsilon=0.1):
        return Norm(self.place(self.normal(columns)), epsilon, self.place(self.normal(columns)))

    def spans(self, lengths):
        starts = [sum(lengths[:i]) for i in range(len(lengths))]
        return Spans(self.place(torch.tensor([starts, lengths], dtype=torch.int32).T.contiguous()), max(lengths))

    def slots(self, count, capacity, cache_indirection=None, scores=None, **fields):
        state = torch.zeros(count, len(Field), dtype=torch.int32)
        for name, values in fields.items():
            state[:, Field[name.upper()]] = torch.as_tensor(values)
        if cache_indirection is None:
            cache_indirection = torch.arange(count * capacity).view(count, capacity)
        return Slots(
            self.place(state),
            self.place(torch.zeros(count) if scores is None else scores),
            self.place(torch.zeros(count, capacity + 1), torch.int32),
            self.place(torch.zeros(count, capacity + 1)),
            self.place(cache_indirection, torch.int32),
        )

    def run(self, *steps):
        self.backend.compile(list(steps))()
        for frame in self._frames:
            outside = frame.clone()
            outside[1:-1, _BORDER:-_BORDER] = SENTINEL
            assert (outside == SENTINEL).all(), "a kernel wrote outside its buffer"


def with_twin(backend, case, seed=0):
    """`case(rig)` runs some steps and returns a list of tensors. Pair each with the twin's."""
    ours, twins = case(Rig(backend, seed)), case(Rig(TWIN, seed))
    return [(got.cpu(), wanted) for got, wanted in zip(ours, twins, strict=True)]


def extended(part, value):
    """A step or its norm, with one more field, which no kernel knows and which is None by default."""
    return make_dataclass("Extended", [("novelty", object, None)], bases=(type(part),), frozen=True)(
        **vars(part), novelty=value
    )


def whole_codes(rows, k, random=None):
    """Inputs that 8-bit blocks hold exactly, so that integer products can be held to float32's tolerance."""
    codes = torch.randint(-127, 128, (rows, k // 32, 32), generator=random).float()
    # AVX2 takes a larger scale unless each pair's sum is under 128, and each four pairs' magnitudes under 252.
    halves = codes.view(rows, -1, 2, 4, 2, 2)
    halves[:, :, 0, :, 0] = (halves[:, :, 0, :, 0] / 7).trunc()
    codes[..., 4:6] = torch.tensor([0, -127])
    codes[..., 1::2] = -codes[..., 1::2].copysign(codes[..., ::2])
    halves.copy_((halves * (251 / halves.abs().sum((3, 5), keepdim=True)).clamp(max=1)).trunc())
    return (codes * 2.0 ** torch.randint(-9, -5, (rows, k // 32, 1), generator=random)).flatten(1)


def assert_close(got, wanted, tolerance):
    """No element is off by more than `tolerance` times the largest wanted. Zeros would be off by 1."""
    assert (got.shape, got.dtype) == (wanted.shape, wanted.dtype)
    got, wanted = got.detach(), wanted.detach()
    scale = wanted.double().abs().max()
    assert scale > 0
    error = float((got.double() - wanted.double()).abs().max() / scale)
    assert error <= tolerance, f"off by {error:.3g} of the largest value, and {tolerance:.3g} is allowed"


def rounding(*dtypes):
    """A tolerance for results that pass through these types."""
    return max(1e-5, *(1.5 * torch.finfo(dtype).eps for dtype in dtypes))
