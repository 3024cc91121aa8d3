"""Work on quantised blocks, in plain PyTorch."""

from typing import assert_never

import torch
from torch import Tensor

from pentode.backends.twin import layers
from pentode.backends.twin.formulas import rules_on
from pentode.backends.work import BlockProduct, BlockWork, Decoding, Encoding, Expansion, Product
from pentode.formats import Q4_0, Q8_1
from pentode.formats.decoder import Bits, Field, Number, Part

_BLOCKS_AT_ONCE = 2**19  # bounds the float32 temporaries


def perform(work: BlockWork) -> None:
    match work:
        case Encoding():
            for values, out in zip(work.values.split(_BLOCKS_AT_ONCE), work.out.split(_BLOCKS_AT_ONCE), strict=True):
                out.copy_(work.format.encode(values))
        case Decoding():
            index = torch.arange(work.decoder.values, dtype=torch.int32, device=work.data.device)
            fields = (_read(field, work.data, index) for field in work.decoder.fields)
            work.out.copy_(work.decoder.formula.evaluate(rules_on(work.data.device), *fields)[0])
        case BlockProduct():
            a, b = Q8_1.decode(work.a.contiguous()), Q4_0.decode(work.b.contiguous())
            work.out.copy_((a.view(len(b), -1, a.shape[2]) @ b.mT).view_as(work.out))
        case Product():
            layers.linear(work.step)
        case Expansion():
            work.out.copy_(work.format.decode(work.weights[work.first :][: len(work.out)]))
        case _:
            assert_never(work)


def _read(field: Field, data: Tensor, index: Tensor) -> Tensor:
    match field:
        case Number():
            return data.view(torch.float16)[:, field.offset // 2, None].float()
        case Part():
            return index // field.shared_by
        case Bits():
            byte, shift = field.place(index)
            bits: Tensor = data[:, byte] >> shift & field.mask
            return bits
    assert_never(field)
