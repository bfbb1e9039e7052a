"""Where every token went."""

from typing import NamedTuple, Self

from headrace.errors import DataError, counted
from headrace.formats.interface import Documents, Integers


class Tally(NamedTuple):
    """Counts for a row, or summed over rows. A document counts in the row that holds its start."""

    rows: int = 0  # that hold any token
    tokens: int = 0  # that carry weight in the loss
    documents: int = 0
    cut_documents: int = 0  # longer than a row
    text_bytes: int = 0
    truncated_tokens: int = 0
    lone_tokens: int = 0  # of documents with no target, and of earlier answers that a template leaves out
    skipped_records: int = 0  # damaged; counted in the first epoch only
    skipped_bytes: int = 0
    withheld_documents: int = 0  # of the evaluation and gate sets; counted in the first epoch only

    @classmethod
    def of_rows(cls, rows: Integers) -> Self:
        """Sums an array `[row, field]`."""
        return cls(*rows.sum(axis=0, dtype="int64").tolist())

    @classmethod
    def left_out_of(cls, documents: Documents) -> Self:
        records = sum(each.records for each in documents.damage)
        size = sum(each.size for each in documents.damage)
        return cls(skipped_records=records, skipped_bytes=size, withheld_documents=documents.withheld)

    def plus(self, other: "Tally") -> "Tally":
        return Tally(*(mine + theirs for mine, theirs in zip(self, other, strict=True)))

    @property
    def dropped_tokens(self) -> int:
        return self.truncated_tokens + self.lone_tokens

    def require_tolerable(self, max_bad_fraction: float | None, data_bytes: int) -> None:
        """Quick validation leaves most damage to be found here, at read time."""
        if max_bad_fraction is not None and self.skipped_bytes > max_bad_fraction * data_bytes:
            raise DataError(
                f"{counted(self.skipped_records, 'damaged record')} make up {self.skipped_bytes / data_bytes:.3%} of "
                f"the data, over max_bad_fraction={max_bad_fraction:g}. `headrace validate` lists them."
            )
