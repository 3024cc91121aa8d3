"""A NumPy matrix of float32, with a vector in each row and NaN for a bad one."""

import io
from collections.abc import Sequence

import numpy as np

from pentode.jobs.writers.writer import Answered, Encoded, Writer


def matrix_of(vectors: Sequence[np.ndarray | None], width: int) -> np.ndarray:
    absent = np.full(width, np.nan, np.float32)
    return np.array([absent if vector is None else vector for vector in vectors], "<f4").reshape(-1, width)


class NpyWriter(Writer):
    def start(self) -> bytes:
        header, shape = io.BytesIO(), (self.layout.table.count, self.layout.width)
        np.lib.format.write_array_header_1_0(header, {"descr": "<f4", "fortran_order": False, "shape": shape})
        return header.getvalue()

    def encode(self, rows: Sequence[Answered]) -> Encoded:
        return Encoded(matrix_of([row.answers[0] for row in rows], self.layout.width).tobytes())
