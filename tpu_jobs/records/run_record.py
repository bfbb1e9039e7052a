"""What a run was started with, so that a resume can tell what differs."""

import logging
from collections.abc import Iterator
from typing import Any

from configs.run_config import added_settings, setting_names
from headrace.datasets.manifest import Shard, Split
from headrace.errors import DataError, SettingsError, listed
from headrace.pipeline.rows import RowMaker
from headrace.roles import Role
from headrace.schema import Stored
from tpu_jobs.bundle import code_version
from tpu_jobs.model.architecture import Architecture
from tpu_jobs.records.plan import Plan
from tpu_jobs.records.spec import JobSpec

log = logging.getLogger(__name__)

_START_ANEW = "Restore that, or choose another run_name; load_parameters_path carries the weights over."


class RunRecord(Stored):
    settings: dict[str, Any]
    architecture: Architecture
    tokenizer_fingerprint: str | None
    code_version: str
    work: str

    @classmethod
    def _upgraded(cls, fields: dict[str, Any]) -> dict[str, Any]:
        return super()._upgraded(fields | {"settings": added_settings() | fields["settings"]})

    @classmethod
    def of(cls, spec: JobSpec) -> "RunRecord":
        return cls(
            settings=spec.config.flat(),
            architecture=spec.architecture,
            tokenizer_fingerprint=spec.tokenizer_fingerprint,
            code_version=code_version(),
            work=spec.work,
        )

    def require_resumable(self, now: "RunRecord", plan: Plan, rows: type[RowMaker], run_dir: str) -> None:
        def fixed(record: RunRecord) -> dict[str, Any]:
            return {key: record.settings[key] for key in setting_names(Role.FIXED)} | record.architecture.model_dump()

        planned = plan.model_dump(include=set(self.settings))
        before = fixed(self) | planned
        after = fixed(now) | {key: now.settings[key] or value for key, value in planned.items()}
        if rows.one_row_a_record:  # then it is the cure for a record that is too long, and changes no other
            del before["use_truncation"]
        changes = [f"{key} was {before[key]} and is now {after[key]}" for key in before if before[key] != after[key]]
        if self.tokenizer_fingerprint != now.tokenizer_fingerprint:
            changes.append("the tokenizer is another one")
        if changes:
            raise SettingsError(f"Cannot resume {run_dir}: {'; '.join(changes)}. {_START_ANEW}")


def _same_content(before: Shard, now: Shard) -> bool:
    if before.digest and now.digest:
        return before.digest == now.digest
    if (before.file[1:], before.slice) == (now.file[1:], now.slice):
        return True
    # Under quick validation, a bucket's stamp is a checksum, but a disk's says nothing about content.
    checksums = all(shard.file.stamp.startswith("crc32c") for shard in (before, now))
    if checksums or before.ends_digest != now.ends_digest:
        return False
    unchanged = "Its size and both ends are unchanged, and quick validation compares no more."
    log.warning("%s has a new stamp. %s", now.file.path, unchanged)
    return True


def _data_changes(before: Split, now: Split) -> Iterator[str]:
    if before.withheld != now.withheld:
        yield "other documents are left out for the gate set (a retraining run is resumed by retraining)"
    mixtures = [[(source.format, source.weight) for source in split.sources] for split in (before, now)]
    if mixtures[0] != mixtures[1]:
        yield f"the formats and weights were {mixtures[0]} and are now {mixtures[1]}"
    elif [len(each.shards) for each in before.sources] != [len(each.shards) for each in now.sources]:
        old, new = ({shard.file.path for shard in split.shards} for split in (before, now))
        yield f"it had {len(before.shards)} shards and now has {len(now.shards)}"
        yield from (f"{path} is {'new' if path in new else 'gone'}" for path in sorted(old ^ new))
    else:
        pairs = zip(before.shards, now.shards, strict=True)
        yield from (f"{new.file.path} holds other records" for old, new in pairs if not _same_content(old, new))


def require_same_data(before: Split, now: Split, run_dir: str) -> None:
    if changes := list(_data_changes(before, now)):
        raise DataError(
            f"Cannot resume {run_dir}, as the training data has changed: {listed(changes, 5)}. {_START_ANEW}"
        )
