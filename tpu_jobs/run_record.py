"""What a run was started with, so that a resume can tell what differs."""

import logging
from collections.abc import Iterator
from typing import Annotated, Any, Literal, Self

from configs.groups import USUAL_MOMENTUM, USUAL_RATE, USUAL_WARMUP, USUAL_WEIGHT_DECAY
from configs.run_config import added_settings, setting_names
from headrace.datasets.manifest import RULES, Shard, Split
from headrace.errors import DataError, listed
from headrace.schema import Added, Frozen, Role, Stored
from tpu_jobs.bundle import code_version
from tpu_jobs.model.architecture import Architecture
from tpu_jobs.model.kernels import KernelCheck
from tpu_jobs.progress import Plan
from tpu_jobs.protocol.spec import JobSpec
from tpu_jobs.step_plan import ChosenPlan

log = logging.getLogger(__name__)

START_ANEW = "Restore that, or choose another run_name; load_parameters_path carries the weights over."


class Change(Frozen):
    from_step: int
    setting: str
    before: Any
    after: Any


class Correction(Frozen):
    """An earlier release began the run. From this step on, its data is read and tokenized by today's rules."""

    from_step: int
    earlier_rules: int
    documents_differ: bool
    """Whether its files are known to give other documents than they did, such as with their labels."""


class Defaults(Frozen):
    """What it means for a run to leave the optimizer's settings unset."""

    chosen_for: Literal["new weights", "a trained model", ""]
    """Empty if the run, or its model's first night, is from before there was a choice."""
    learning_rates: dict[str, float]
    """By `opt_type`."""
    settings: dict[str, Any]

    @classmethod
    def with_cosine(cls, rate: float = USUAL_RATE, warmup: float = USUAL_WARMUP) -> Self:
        settings = {"opt_type": "adamw", "lr_schedule_type": "cosine", "warmup_steps_fraction": warmup}
        settings |= {"adam_b1": USUAL_MOMENTUM, "adam_weight_decay": USUAL_WEIGHT_DECAY, "init_scale": 1.0}
        return cls(chosen_for="", learning_rates={"adamw": rate, "muon": rate}, settings=settings)

    @property
    def is_recipe(self) -> bool:
        return self.chosen_for == "new weights"


class RunRecord(Stored):
    settings: dict[str, Any]
    architecture: Architecture
    tokenizer_fingerprint: str | None
    code_version: str
    work: str
    changes: Annotated[tuple[Change, ...], Added(())] = ()
    """Oldest first. `settings` has the last values."""
    chosen_plan: Annotated[ChosenPlan | None, Added(None)] = None
    defaults: Defaults = Defaults.with_cosine()
    trained_on_conversations: Annotated[bool, Added(False)] = False
    """This run was, or one that it comes from."""
    correction: Annotated[Correction | None, Added(None)] = None
    attention: Annotated[KernelCheck | None, Added(None)] = None
    """Of its last job, as are its devices, whose kind is in JAX's words."""
    device_kind: Annotated[str, Added("")] = ""
    devices: Annotated[int, Added(0)] = 0

    @classmethod
    def _upgraded(cls, fields: dict[str, Any]) -> dict[str, Any]:
        settings = added_settings() | fields["settings"]
        # These two may have come from a preset, which no longer has them.
        rate, warmup = settings["learning_rate"], settings["warmup_steps_fraction"]
        defaults = fields.get("defaults") or Defaults.with_cosine(rate, warmup)
        earlier = {"trained_on_conversations": settings["use_sft"], "defaults": defaults}
        return super()._upgraded(earlier | fields | {"settings": settings})

    @classmethod
    def of(cls, spec: JobSpec) -> "RunRecord":
        return cls(
            settings=spec.config.flat(),
            architecture=spec.architecture,
            tokenizer_fingerprint=spec.tokenizer_fingerprint,
            code_version=code_version(),
            work=spec.work,
            chosen_plan=spec.chosen_plan,
        )

    def settings_at(self, step: int) -> dict[str, Any]:
        return self.settings | {each.setting: each.before for each in reversed(self.changes) if each.from_step > step}

    def resumed_as(self, now: "RunRecord", step: int) -> "RunRecord":
        """What was changed at `step` or later never trained anything that is kept."""
        held, kept = self.settings_at(step - 1), [each for each in self.changes if each.from_step < step]
        if (held["remat_policy"], now.settings["remat_policy"]) == ("full", ""):  # 0.2.0 stored its default so
            held["remat_policy"] = ""
        keys = [key for key, value in now.settings.items() if value != held[key]]
        new = (Change(from_step=step, setting=key, before=held[key], after=now.settings[key]) for key in keys)
        return now.replace(changes=(*kept, *new))

    def gone_back_to(self, step: int) -> "RunRecord":
        """The steps from there are done again, with the last values."""
        return self.replace(changes=tuple(each.replace(from_step=min(each.from_step, step)) for each in self.changes))

    def differences(self, now: "RunRecord", roles: Role, plan: Plan | None = None) -> dict[str, str]:
        """In the settings with these roles, the model's shape, the tokenizer, and what the plan fixes."""

        def compared(record: RunRecord) -> dict[str, Any]:
            return {key: record.settings[key] for key in setting_names(roles)} | record.architecture.model_dump()

        planned = plan.model_dump(include=set(self.settings)) if plan else {}
        before = compared(self) | planned
        after = compared(now) | {key: now.settings[key] or value for key, value in planned.items()}
        found = {key: f"{key} was {before[key]} and is now {after[key]}" for key in before if before[key] != after[key]}
        if self.tokenizer_fingerprint != now.tokenizer_fingerprint:
            found["tokenizer"] = "the tokenizer is another one"
        return found


def may_be_read_otherwise(stored: Split) -> bool:
    """Whether its files might have given other documents to the release that began its run."""
    return stored.rules < RULES and (stored.kind != "text" or "jsonl" in stored.format)


def _is_untouched(before: Shard, now: Shard) -> bool:
    return (before.file, before.slice) == (now.file, now.slice) and before.change_time in (None, now.change_time)


def _same_content(before: Shard, now: Shard) -> bool:
    if before.digest and now.digest:
        return before.digest == now.digest
    if (before.file[1:], before.version[1:]) == (now.file[1:], now.version[1:]):
        return True
    # Under quick validation, a bucket's stamp is a checksum, but a disk's says nothing about content.
    checksums = all(shard.file.stamp.startswith("crc32c") for shard in (before, now))
    if checksums or before.ends_digest != now.ends_digest:
        return False
    unchanged = "Its size and both ends are unchanged, and quick validation compares no more."
    log.warning("%s has a new stamp. %s", now.file.path, unchanged)
    return True


def data_changes(before: Split, now: Split) -> Iterator[str]:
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
        by_stamps = may_be_read_otherwise(before) and before.holdout_fraction == now.holdout_fraction
        for then, shard in zip(before.shards, now.shards, strict=True):
            if not (by_stamps and _is_untouched(then, shard)) and not _same_content(then, shard):
                yield f"{shard.file.path} holds other records"


def documents_differ(before: Split, now: Split) -> bool:
    """Of the same files, as far as validation has read them."""
    for then, shard in zip(before.shards, now.shards, strict=False):
        if then.ends_digest != shard.ends_digest or (then.digest and shard.digest and then.digest != shard.digest):
            return True
    return before.columns != now.columns


def require_same_data(before: Split, now: Split, action: str, causes: list[str]) -> None:
    """`causes` are changed settings, which say more than the shards that they lead to."""
    if changes := list(data_changes(before, now)):
        changes = causes or changes
        raise DataError(f"Cannot {action}, as the training data has changed: {listed(changes, 5)}. {START_ANEW}")
