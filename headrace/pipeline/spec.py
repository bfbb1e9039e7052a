"""What a builder has been told about its pipeline, and how the user's own filters and maps are applied."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from headrace.errors import DataError, HeadraceError, SettingsError
from headrace.formats.conversations import as_document, holds_messages, is_structure, structure_of
from headrace.formats.interface import Columns, Documents
from headrace.pipeline.tally import Tally
from headrace.tokenizers.tokenizer import Tokenizer

# Version 1's lanes ignore long documents, its windows hold at most one epoch, and its Parquet blocks are row groups.
LATEST_ORDER_VERSION = 2  # a change to which rows a step sees needs a new one; stored runs keep theirs


class DocumentFunction(NamedTuple):
    kind: Literal["filter", "map"]
    function: Callable[[Any], Any]


def _text_or_messages(document: bytes) -> Any:
    if holds_messages(document) and isinstance(held := structure_of(document), dict):
        return held["messages"]
    return structure_of(document) if is_structure(document) else document.decode(errors="replace")


def _shown(values: Sequence[Any], columns: Columns) -> Any:
    """Copies, so that a function which changes its argument cannot change a later epoch."""
    shown = [np.array(value) if columns.token_ids else _text_or_messages(value) for value in values]
    return shown[0] if len(shown) == 1 else dict(zip(columns.names, shown, strict=True))


def _stored_value(value: Any, before: Any, token_ids: bool) -> Any:
    if not token_ids and isinstance(value, str):
        return value.encode(errors="replace")
    if not token_ids and isinstance(value, list) and all(isinstance(each, dict) for each in value):
        held = structure_of(before) if holds_messages(before) else None  # its tools stay with it
        return as_document(held | {"messages": value} if isinstance(held, dict) else value)
    if not token_ids and isinstance(value, dict) and value.keys() == {"prompt", "completion"}:
        return as_document(value)
    ids = np.asarray(value)
    if token_ids and ids.ndim == 1 and (ids.dtype.kind in "iu" or not len(ids)):
        return ids.astype(np.int64)
    wanted = "token ids" if token_ids else "a string"
    raise SettingsError(
        f"The function of with_map gave {value!r:.60}, not {wanted}. To drop documents, use with_filter."
    )


def _stored(document: Any, before: list[Any], columns: Columns) -> list[Any]:
    if len(columns.names) == 1:
        return [_stored_value(document, before[0], columns.token_ids)]
    if not isinstance(document, dict) or not document.keys() >= {*columns.names}:
        raise SettingsError(
            f"The function of with_map gave {document!r:.60}, not a dictionary of {list(columns.names)}."
        )
    return [
        _stored_value(document[name], was, columns.token_ids) for name, was in zip(columns.names, before, strict=True)
    ]


def _passed_through(functions: Sequence[DocumentFunction], values: list[Any], columns: Columns) -> list[Any] | None:
    for kind, function in functions:
        try:
            result = function(_shown(values, columns))
        except StopIteration as error:  # it would pass for the end of the data
            raise HeadraceError(f"The function of with_{kind} raised StopIteration.") from error
        if kind == "map":
            values = _stored(result, values, columns)
        elif not result:
            return None
    return values


def apply_functions(functions: Sequence[DocumentFunction], part: Documents, columns: Columns) -> Documents:
    kept = Documents([[] for _ in columns.names], [], part.damage, part.path, part.withheld)
    for position, *values in zip(part.positions, *part.columns, strict=True):
        try:
            if (record := _passed_through(functions, values, columns)) is not None:
                kept.add(position, record)
        except Exception as error:
            error.add_note(f"On the document of {part.path} at offset {position}.")
            raise
    return kept


def bos_and_eos(tokenizer: Tokenizer, add_bos: bool, add_eos: bool) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The ids before and after a document. A mark that the tokenizer lacks is left out."""
    bos = (tokenizer.bos_id,) if add_bos and tokenizer.bos_id is not None else ()
    eos = (tokenizer.eos_id,) if add_eos and tokenizer.eos_id is not None else ()
    return bos, eos


class RefusedRecordError(DataError):
    pass


@dataclasses.dataclass(frozen=True)
class PipelineSpec:
    columns: Columns
    host_index: int = 0
    host_count: int = 1
    vocab_size: int | None = None
    tokenized_by: str | None = None
    tokenizer: Tokenizer | None = None
    bos: tuple[int, ...] = ()
    eos: tuple[int, ...] = ()
    functions: tuple[DocumentFunction, ...] = ()
    truncate: bool = False
    seed: int | None = None  # None: file order
    order_version: int = 1  # of file order; `with_shuffling` and a run set their own
    epochs: int | None = 1  # None: for ever
    shift: bool = False
    batch_size: int = 0
    length: int = 0
    pack: bool = False
    fill_to: int = 0  # packing adds nothing to a row beyond this; 0: its length
    drop_remainder: bool = False
    lanes: int | None = None
    weights_matter: bool = True  # not where a mixture is only scored
    skips_damage: bool = False
    run_checks_states: bool = False  # a run compares its data and settings itself before it resumes
    prefetch: int = 0
    workers: int = 0

    @property
    def host_rows(self) -> range:
        start, stop = (self.batch_size * host // self.host_count for host in (self.host_index, self.host_index + 1))
        return range(start, stop)

    def refused(self, path: str, position: int, error: Exception) -> Tally:
        """For a conversation that the chat template cannot write."""
        if not self.skips_damage:
            advice = "on_bad_data=skip leaves such records out."
            raise RefusedRecordError(f"{path}, offset {position}: {error}. {advice}") from error
        return Tally(skipped_records=1)

    def check(self) -> None:
        if not self.batch_size:
            raise SettingsError("Call with_batching before build.")
        if self.order_version > LATEST_ORDER_VERSION:
            problem = f"The data order of version {self.order_version} is a later release's."
            raise SettingsError(f"{problem} Upgrade Headrace.")
        if not 0 <= self.host_index < self.host_count:
            raise SettingsError(f"host_index {self.host_index} is not one of {self.host_count} hosts.")
        if self.lanes and self.batch_size % self.lanes:
            raise SettingsError(f"data_lanes={self.lanes} does not divide the global batch size {self.batch_size}.")
        names, token_ids = list(self.columns.names), self.columns.token_ids
        if not token_ids and not self.tokenizer:
            raise SettingsError(f"The column {names} holds text: call with_tokenization.")
        if token_ids and self.tokenizer and self.tokenizer.fingerprint != self.tokenized_by:
            raise SettingsError(f"The column {names} already holds token ids: leave with_tokenization out.")
