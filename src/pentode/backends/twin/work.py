"""What `Backend.perform` takes, in plain PyTorch."""

from typing import assert_never

from pentode.backends.twin import attention, layers
from pentode.backends.work import (
    Attention,
    AttentionBackward,
    BlockMatmul,
    Decoding,
    DenseBias,
    Encoding,
    Expansion,
    PackedMatmul,
    Work,
)
from pentode.formats import Q4_0, Q8_1

_BLOCKS_AT_ONCE = 2**19  # bounds the float32 temporaries


def perform(work: Work) -> None:
    match work:
        case Encoding():
            for values, out in zip(work.values.split(_BLOCKS_AT_ONCE), work.out.split(_BLOCKS_AT_ONCE), strict=True):
                out.copy_(work.format.encode(values))
        case Decoding():
            work.out.copy_(work.format.decode(work.data))
        case BlockMatmul():
            a, b = Q8_1.decode(work.a.contiguous()), Q4_0.decode(work.b.contiguous())
            work.out.copy_((a.view(len(b), -1, a.shape[2]) @ b.mT).view_as(work.out))
        case PackedMatmul():
            layers.linear(work.step)
        case Expansion():
            work.out.copy_(work.format.decode(work.weights[work.first :][: len(work.out)]))
        case Attention():
            attention.attend(work)
        case AttentionBackward():
            attention.differentiate(*work)
        case DenseBias():
            work.out.copy_(work.spread().unfold(1, work.out.shape[2], 1).flip(1))
        case _:
            assert_never(work)
