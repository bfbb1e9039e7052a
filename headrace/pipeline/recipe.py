"""What both builders collect, and which combinations they refuse."""

import copy
import dataclasses
import logging
from typing import Any, Self

from headrace.errors import SettingsError
from headrace.formats.interface import Columns
from headrace.parallel import usable_cores
from headrace.tokenizers.tokenizer import Tokenizer

log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Recipe:
    columns: Columns
    pairs: bool
    host_index: int
    host_count: int
    vocab_size: int | None
    tokenized_by: str | None = None
    tokenizer: Tokenizer | None = None
    bos: tuple[int, ...] = ()
    eos: tuple[int, ...] = ()
    truncate: bool = False
    seed: int | None = None  # None: file order
    epochs: int | None = 1  # None: for ever
    shift: bool = False
    batch_size: int = 0
    length: int = 0
    pack: bool = False
    drop_remainder: bool = False
    lanes: int | None = None
    prefetch: int = 0
    workers: int = 0

    @property
    def host_rows(self) -> range:
        start, stop = (self.batch_size * host // self.host_count for host in (self.host_index, self.host_index + 1))
        return range(start, stop)

    @property
    def identity(self) -> list[object]:
        """What decides the batches, apart from the data. Epochs only decide where they end."""
        tokens = (self.tokenizer and self.tokenizer.fingerprint, self.bos, self.eos)
        truncate = self.truncate and not self.pairs  # a pair is one row either way
        return [self.columns, tokens, truncate, self.seed, self.shift, self.batch_size, self.length, self.pack]

    def check(self) -> None:
        if not self.batch_size:
            raise SettingsError("Call with_batching before build.")
        if not 0 <= self.host_index < self.host_count:
            raise SettingsError(f"host_index {self.host_index} is not one of {self.host_count} hosts.")
        if self.lanes and self.batch_size % self.lanes:
            raise SettingsError(f"data_lanes={self.lanes} does not divide the global batch size {self.batch_size}.")
        names, token_ids = list(self.columns.names), self.columns.token_ids
        if not token_ids and not self.tokenizer:
            raise SettingsError(f"The column {names} holds text: call with_tokenization.")
        if token_ids and self.tokenizer and self.tokenizer.fingerprint != self.tokenized_by:
            raise SettingsError(f"The column {names} already holds token ids: leave with_tokenization out.")
        if self.pairs:
            self._check_pairs(names)
        elif len(names) != 1:
            raise SettingsError(f"Give one column, not {names}, or use_dpo=True for preference pairs.")

    def _check_pairs(self, names: list[str]) -> None:
        if len(names) not in (2, 3):
            raise SettingsError(f"Preference pairs need [chosen, rejected] or [prompt, chosen, rejected], not {names}.")
        if self.pack:
            raise SettingsError("Preference pairs are padded, not packed: pass pack=False.")
        if self.shift:
            raise SettingsError("Preference pairs are not shifted: leave with_shift out.")
        if self.length < 2:
            raise SettingsError("A preference pair needs a length of at least 2.")


def _require_at_least(least: int, **values: int | None) -> None:
    for name, value in values.items():
        if value is not None and (not hasattr(value, "__index__") or value < least):
            raise SettingsError(f"{name} must be a whole number of at least {least}, not {value!r}.")


class RecipeBuilder:
    """The fluent methods. Each returns a new builder, and their order does not matter."""

    def __init__(self, recipe: Recipe) -> None:
        self._recipe = recipe
        self._called: frozenset[str] = frozenset()

    def _with(self, method: str, **changes: Any) -> Self:
        if method in self._called:
            raise SettingsError(f"{method} is called twice on one builder.")
        builder = copy.copy(self)
        builder._recipe, builder._called = dataclasses.replace(self._recipe, **changes), self._called | {method}
        return builder

    def with_tokenization(self, tokenizer: Tokenizer, *, add_bos: bool = True, add_eos: bool = True) -> Self:
        """Tokenizes the text, and marks each document's start and end once."""
        marks: dict[str, tuple[int, ...]] = {}
        for name, wanted, id in (("bos", add_bos, tokenizer.bos_id), ("eos", add_eos, tokenizer.eos_id)):
            if wanted and id is None:
                log.warning(f"The tokenizer has no {name.upper()} token, so none is added. Set add_{name}=false.")
            marks[name] = (id,) if wanted and id is not None else ()
        return self._with("with_tokenization", tokenizer=tokenizer, **marks)

    def with_truncation(self) -> Self:
        """Keeps only the first row of a long document, and counts the rest. Without it, nothing is lost."""
        return self._with("with_truncation", truncate=True)

    def with_shuffling(self, seed: int = 0) -> Self:
        """Shuffles anew in each epoch. Without it, documents keep file order."""
        _require_at_least(0, seed=seed)
        return self._with("with_shuffling", seed=int(seed))

    def with_repeat(self, epochs: int | None = None) -> Self:
        """Passes over the data this often, or for ever."""
        _require_at_least(1, epochs=epochs)
        return self._with("with_repeat", epochs=epochs)

    def with_shift(self) -> Self:
        """Makes each target the next token of its document. Without it, targets equal inputs."""
        return self._with("with_shift", shift=True)

    def with_batching(
        self,
        batch_size: int,
        length: int,
        *,
        pack: bool | None = None,
        drop_remainder: bool = False,
        lanes: int | None = None,
    ) -> Self:
        """`batch_size` rows over all hosts, of `length` tokens; packed unless they are preference pairs.

        `drop_remainder` ends before the first batch with an empty row. `lanes` divides `batch_size`,
        and by default follows from it and the data's size.
        """
        _require_at_least(1, batch_size=batch_size, length=length, lanes=lanes)
        pack = not self._recipe.pairs if pack is None else pack
        shape = {"batch_size": int(batch_size), "length": int(length), "lanes": lanes}
        return self._with("with_batching", pack=pack, drop_remainder=drop_remainder, **shape)

    def with_prefetch(self, batches: int = 2, *, workers: int | None = None) -> Self:
        """Keeps `batches` ready, and tokenizes ahead on `workers` threads (one a core, up to 16, if unset)."""
        _require_at_least(0, batches=batches, workers=workers)
        return self._with(
            "with_prefetch", prefetch=batches, workers=min(usable_cores(), 16) if workers is None else workers
        )
