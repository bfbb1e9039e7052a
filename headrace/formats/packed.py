"""A column whose documents are ranges of one array."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import numpy as np


@dataclasses.dataclass(frozen=True)
class Packed:
    values: Any  # uint8 for text, int64 for token ids
    bounds: Any  # [document, (start, stop)]

    def __len__(self) -> int:
        return len(self.bounds)

    @property
    def lengths(self) -> Any:
        return self.bounds[:, 1] - self.bounds[:, 0]

    def views(self) -> Iterator[memoryview]:
        return map(memoryview(self.values).__getitem__, map(slice, *self.bounds.T.tolist()))

    def __iter__(self) -> Iterator[Any]:
        """As the documents of any other column."""
        return map(bytes if self.values.dtype == np.uint8 else np.asarray, self.views())

    def only(self, kept: Any) -> "Packed":
        return Packed(self.values, self.bounds[kept])
