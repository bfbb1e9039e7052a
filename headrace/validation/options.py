from typing import Annotated, Literal

import pydantic

from headrace.schema import Options, Role


class CheckOptions(Options):
    """How thoroughly the data is checked, and what damage leads to.

    >>> CheckOptions(on_bad_data="skip", max_bad_fraction=0.001).validation
    'full'
    """

    validation: Annotated[Literal["full", "quick"], Role.DATA] = "full"
    """`full` reads every record. `quick` reads each shard's two ends, and leaves the rest to read time."""
    on_bad_data: Annotated[Literal["fail", "skip"], Role.DATA] = "fail"
    """`skip` leaves damaged records out and counts them. The source is never changed."""
    max_bad_fraction: Annotated[float, Role.DATA] = pydantic.Field(default=0.01, ge=0, le=1)
    """Under `skip`, the share of a split's bytes that may be damaged before it is refused."""
    validation_workers: Annotated[int | None, Role.EXECUTION] = pydantic.Field(default=None, ge=1)
    """Processes for full validation, curation and pretokenizing. Unset: one a core, if there is enough data."""
