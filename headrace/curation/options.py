"""The settings of curation."""

import typing
from typing import Annotated, Any, Literal

import pydantic

from headrace.curation.keep_where import Condition
from headrace.schema import Added, Options, Role

QualityFilter = Literal["gopher_repetition", "gopher_quality", "c4", "fineweb"]
QUALITY_FILTERS = typing.get_args(QualityFilter)


class CurationOptions(Options):
    """Which training documents are removed. With nothing set, all are kept.

    >>> CurationOptions(quality_filters=["c4", "gopher_quality"], keep_where=["score>=3"]).quality_filters
    ('gopher_quality', 'c4')
    """

    quality_filters: Annotated[tuple[QualityFilter, ...], Role.DATA, Added(())] = ()
    """Rules for English web pages; all four make FineWeb's recipe. `c4` also removes lines from what it keeps."""
    keep_where: Annotated[tuple[str, ...], Role.DATA, Added(())] = ()
    """Conditions that a document has to meet, like `score>=3`. `lang?=en` also keeps records without the column."""
    languages: Annotated[tuple[str, ...], Role.DATA, Added(())] = ()
    """Keep only documents in these languages, given as codes like `en` or `de`."""
    deduplicate: Annotated[Literal["none", "exact", "near"], Role.DATA, Added("none")] = "none"
    """Keep only the first of several copies. `near` also finds copies with small changes."""
    decontaminate: Annotated[bool, Role.DATA, Added(False)] = False
    """Remove documents that share a run of 13 words with an evaluation set."""
    max_removed_fraction: Annotated[float, Role.DATA, Added(0.9)] = pydantic.Field(default=0.9, ge=0, le=1)
    """The data is refused if curation removes more than this share of its documents."""

    @pydantic.field_validator("quality_filters", "keep_where", "languages", mode="before")
    @classmethod
    def _accept_one_value(cls, value: Any) -> Any:
        return [value] if isinstance(value, str) else value

    @pydantic.field_validator("languages", mode="before")
    @classmethod
    def _accept_norwegian(cls, codes: Any) -> Any:
        """YAML reads a bare `no` as false."""
        return ["no" if code is False else code for code in codes] if isinstance(codes, list) else codes

    @pydantic.field_validator("languages")
    @classmethod
    def _sort_languages(cls, codes: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(sorted({code.lower() for code in codes}))

    @pydantic.field_validator("quality_filters")
    @classmethod
    def _order_as_fineweb(cls, filters: tuple[QualityFilter, ...]) -> tuple[QualityFilter, ...]:
        return tuple(name for name in QUALITY_FILTERS if name in filters)

    @pydantic.field_validator("keep_where")
    @classmethod
    def _check_conditions(cls, conditions: tuple[str, ...]) -> tuple[str, ...]:
        for each in conditions:
            Condition.parse(each)
        return conditions

    @property
    def is_wanted(self) -> bool:
        asked = self.quality_filters or self.keep_where or self.languages or self.decontaminate
        return bool(asked) or self.deduplicate != "none"
