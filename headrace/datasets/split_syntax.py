"""TFDS's split language: `train`, `train[:10%]`, `train[-5%:]+validation`, `train[:2shard]`, `all`."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from headrace.errors import SettingsError

_TERM = re.compile(r"(?P<name>[\w-]+)(\[(?P<selector>[^\[\]]*)\])?")
_BOUND = re.compile(r"(?P<value>-?(\d{1,18}(_\d{1,18}){0,6}(\.\d*)?|\.\d+))(?P<unit>%|shard)?", re.ASCII)


class Term(NamedTuple):
    """One operand of `+`."""

    text: str
    name: str
    start: float | None = None
    stop: float | None = None
    unit: str = ""  # "%", "shard", or nothing for records

    @property
    def whole_shards(self) -> bool:
        return self.unit == "shard" or (self.start is None and self.stop is None)

    def shard_range(self, shards: int) -> range:
        start, stop = (None if bound is None else int(bound) for bound in (self.start, self.stop))
        # In TFDS, `0shard` as an end is the end of the split, which makes `train[-1shard]` the last shard.
        return range(shards)[start : stop or None]

    def record_range(self, total: int) -> range:
        def position(bound: float | None, default: int) -> int:
            if bound is None:
                return default
            records = round(bound * total / 100.0) if self.unit == "%" else int(bound)
            if abs(records) > total:
                raise SettingsError(f"The split {self.text} reaches past the {total:,} records of {self.name}.")
            return records + total if records < 0 else records

        return range(position(self.start, 0), position(self.stop, total))


def _parse_term(text: str) -> Term:
    wrong = SettingsError(
        f"Cannot read the split {text!r}. Write it like train, train[:10%], train[1000:2000], "
        "train[:2shard] or train[-5%:]+validation."
    )
    if not (term := _TERM.fullmatch(text)):
        raise wrong
    name, selector = term["name"], term["selector"]
    if selector is None:
        return Term(text, name)
    if name == "all":
        raise SettingsError(f"{text}: `all` cannot be sliced. Slice each split, as in train[:10%]+test[:10%].")
    parts = selector.split(":")
    bounds = [_BOUND.fullmatch(part) for part in parts]
    if len(parts) > 2 or not any(bounds) or any(part and not bound for part, bound in zip(parts, bounds, strict=True)):
        raise wrong
    units = {bound["unit"] for bound in bounds if bound} - {None}
    unit = next(iter(units), "")
    values = [float(bound["value"]) if bound else None for bound in bounds]
    if len(units) > 1 or (unit != "%" and "." in selector):
        raise wrong
    if len(parts) == 2:
        return Term(text, name, values[0], values[1], unit)
    if unit != "shard":
        raise SettingsError(
            f"The split {text} lacks a colon. Write {name}[:{selector}] for the part before that point, "
            f"or {name}[{selector}:] for the part after it."
        )
    return Term(text, name, values[0], (values[0] or 0) + 1, unit)


def parse_split(text: str, existing: Sequence[str]) -> list[Term]:
    """`existing` are the dataset's splits, for which `all` stands."""
    terms = [_parse_term(re.sub(r"\s*([\[\]:%])\s*", r"\1", part.strip())) for part in text.split("+")]
    return [each for term in terms for each in ([Term(n, n) for n in existing] if term.name == "all" else [term])]
