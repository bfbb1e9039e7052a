"""What a builder has been told about its pipeline."""

import dataclasses

from headrace.errors import DataError, SettingsError
from headrace.formats.interface import Columns
from headrace.pipeline.document_functions import DocumentFunction
from headrace.pipeline.tally import Tally
from headrace.tokenizers.tokenizer import Tokenizer

LATEST_ORDER_VERSION = 2  # a change to which rows a step sees needs a new one; stored runs keep theirs


class RefusedRecordError(DataError):
    pass


@dataclasses.dataclass(frozen=True)
class PipelineSpec:
    columns: Columns
    host_index: int
    host_count: int
    vocab_size: int | None
    tokenized_by: str | None = None
    tokenizer: Tokenizer | None = None
    bos: tuple[int, ...] = ()
    eos: tuple[int, ...] = ()
    functions: tuple[DocumentFunction, ...] = ()
    truncate: bool = False
    seed: int | None = None  # None: file order
    order_version: int = 1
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
        if (version := self.order_version) > LATEST_ORDER_VERSION:
            raise SettingsError(f"The data order of version {version} is a later release's. Upgrade Headrace.")
        if not 0 <= self.host_index < self.host_count:
            raise SettingsError(f"host_index {self.host_index} is not one of {self.host_count} hosts.")
        if self.lanes and self.batch_size % self.lanes:
            raise SettingsError(f"data_lanes={self.lanes} does not divide the global batch size {self.batch_size}.")
        names, token_ids = list(self.columns.names), self.columns.token_ids
        if not token_ids and not self.tokenizer:
            raise SettingsError(f"The column {names} holds text: call with_tokenization.")
        if token_ids and self.tokenizer and self.tokenizer.fingerprint != self.tokenized_by:
            raise SettingsError(f"The column {names} already holds token ids: leave with_tokenization out.")
