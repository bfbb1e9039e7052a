"""What a checkpoint knows beside its arrays."""

from typing import Any, Self

from headrace.schema import Stored
from headrace.stores.run_folder import PROGRESS_FILE, RunFolder


class Progress(Stored):
    steps: int = 0
    tally: dict[str, int] = {}
    position: dict[str, Any] | None = None
    """The pipeline's state, with every lane."""

    @classmethod
    def of_checkpoint(cls, folder: RunFolder, step: int) -> Self:
        return cls.load(f"{folder.checkpoints}/{step}/{PROGRESS_FILE}")
