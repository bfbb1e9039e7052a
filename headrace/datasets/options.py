"""Where the data is and what it holds."""

import os
import re
from typing import Annotated, Any, NamedTuple, Self

import pydantic

from headrace import storage
from headrace.datasets.tuning_columns import meanings_of_a_conversation, without_side_columns
from headrace.errors import SettingsError
from headrace.formats.interface import FileFormat
from headrace.privacy.finding import Kind
from headrace.schema import Added, Options, Role

BUILTIN_DATASET = "builtin:python"
UNNAMED = ("text",)  # the default columns, which name none of tuning data

_NAMED_SET = re.compile(r"(?P<name>\w[\w.-]{0,59})\s*=\s*(?P<pattern>\S.*)")
_WEIGHT = re.compile(r"(?P<pattern>.*),\s*(?P<weight>[-+]?[\d.]+(e[-+]?\d+)?)", re.IGNORECASE)


def _path_as_text(value: Any) -> Any:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


PathText = Annotated[str, pydantic.BeforeValidator(_path_as_text)]


class WeightedPattern(NamedTuple):
    pattern: str
    weight: float


def parse_mixture(files: str) -> list[WeightedPattern]:
    """Reads `a*` or `a*,0.3;b*,0.7`, and makes each pattern absolute."""
    parts: list[str] = []
    for part in files.strip("; ").split(";"):
        if parts and not _WEIGHT.fullmatch(parts[-1].strip()):  # a folder's name may hold a semicolon
            parts[-1] += f";{part}"
        else:
            parts.append(part)
    parts = [part.strip("; ") for part in parts if part.strip("; ")]
    mixture = []
    for part in parts:
        match = _WEIGHT.fullmatch(part)
        if not match and len(parts) > 1:
            raise SettingsError(f"{part!r} has no weight. Write a mixture as 'a*,0.3;b*,0.7'.")
        try:
            weight = float(match["weight"]) if match else 1.0
        except ValueError:
            weight = 0.0
        if not 0 < weight < float("inf"):
            raise SettingsError(f"{part!r}: a mixture's weight must be a number above 0.")
        mixture.append(WeightedPattern(storage.absolute(match["pattern"] if match else part), weight))
    if not mixture:
        raise SettingsError(f"{files!r} names no files.")
    return mixture


def _absolute_mixture(files: str) -> str:
    mixture = parse_mixture(files) if files else []
    return ";".join(f"{pattern},{weight}" if len(mixture) > 1 else pattern for pattern, weight in mixture)


class DataOptions(Options):
    """The dataset: a folder and a name in it, or file patterns.

    >>> DataOptions(dataset_path="gs://bucket/tfds", dataset_name="c4/en:3.1.0", train_split="train[:1%]").train_split
    'train[:1%]'
    """

    dataset_path: Annotated[PathText, Role.DATA | Role.EVAL_DATA] = ""
    """A dataset's folder, or one that holds TFDS datasets, on disk or in a bucket."""
    dataset_name: Annotated[str, Role.DATA] = ""
    """`name[/config][:version]`, or a Hugging Face dataset's config. Not needed if the path holds one."""
    eval_dataset_name: Annotated[str, Role.DATA] = ""
    """Another dataset under the same path to evaluate on."""
    train_split: Annotated[str, Role.DATA] = "train"
    """A split, with slices and unions: `train[:10%]+test`."""
    eval_split: Annotated[str, Role.DATA] = "auto"
    """The split to evaluate on. `auto` takes `validation` if it exists; `none` turns evaluation off."""
    grain_train_files: Annotated[PathText, Role.DATA] = ""
    """A file pattern or folder, or a mixture weighted by tokens: `a*,0.3;b*,0.7`. Comes before `dataset_path`."""
    grain_eval_files: Annotated[PathText, Role.DATA | Role.EVAL_DATA] = ""
    """A file pattern to evaluate on. Takes precedence over `eval_split`."""
    eval_sets: Annotated[tuple[str, ...], Role.DATA | Role.EVAL_DATA, Added(())] = ()
    """More data to evaluate on, each as `name=pattern`. What the settings above give is the set `eval`."""
    holdout_fraction: Annotated[float, Role.DATA, Added(0.0)] = pydantic.Field(default=0.0, ge=0, lt=1)
    """Where there is no evaluation data, this share of the training documents becomes it, chosen by content."""
    redact: Annotated[tuple[Kind, ...], Role.DATA | Role.SCORING, Added(())] = ()
    """The kinds of value to replace with a placeholder like `[EMAIL]`, in training and evaluation data alike."""
    grain_file_type: Annotated[FileFormat | None, Role.DATA] = None
    """Detected if unset. Chooses where a folder holds two formats. `documents` are a file each."""
    train_data_columns: Annotated[tuple[str, ...], Role.ORDER | Role.COLUMNS] = UNNAMED
    """The column, like `text` or `meta.body`. With `use_sft` or `use_dpo`, the usual columns need not be named."""
    eval_data_columns: Annotated[tuple[str, ...] | None, Role.DATA | Role.COLUMNS] = None
    """The same as for training if unset."""
    tokenize_train_data: Annotated[bool, Role.ORDER | Role.COLUMNS] = True
    """False if the column already holds token ids."""
    tokenize_eval_data: Annotated[bool | None, Role.DATA | Role.COLUMNS] = None
    """The same as for training if unset."""
    use_dpo: Annotated[bool, Role.ORDER | Role.COMPILED | Role.SCORED_TOKENS] = False
    """The records are preference pairs, and the loss is DPO's."""
    use_sft: Annotated[bool, Role.ORDER | Role.COMPILED | Role.SCORED_TOKENS, Added(False)] = False
    """The records are conversations or instructions, and only the answers are trained on."""

    @pydantic.field_validator("grain_file_type", mode="before")
    @classmethod
    def _accept_tfds_spelling(cls, value: Any) -> Any:
        return value.lower().replace("_", "") if isinstance(value, str) else value

    @pydantic.field_validator("redact", mode="before")
    @classmethod
    def _accept_one_kind(cls, value: Any) -> Any:
        return [value] if isinstance(value, str) else value

    @pydantic.field_validator("redact")
    @classmethod
    def _sort_kinds(cls, kinds: tuple[Kind, ...]) -> tuple[Kind, ...]:
        return tuple(sorted({*kinds}))

    @pydantic.field_validator("eval_sets", mode="before")
    @classmethod
    def _accept_a_mapping(cls, sets: Any) -> Any:
        return [f"{name}={pattern or ''}" for name, pattern in sets.items()] if isinstance(sets, dict) else sets

    @pydantic.model_validator(mode="after")
    def _check_eval_sets(self) -> Self:
        taken = {"train", "gate", "eval"} if self.grain_eval_files else {"train", "gate"}
        for each in self.eval_sets:
            if not (match := _NAMED_SET.fullmatch(each)):
                raise ValueError(f"eval_sets has {each!r}. Write each set as name=pattern, like 'code=data/code-*'")
            if match["name"] in taken:
                raise ValueError(f"in eval_sets, the name {match['name']} is already in use. Choose another")
            taken.add(match["name"])
        return self

    @property
    def is_tuning(self) -> bool:
        """Whether the records are conversations or pairs, whose columns are known by their names."""
        return self.use_sft or self.use_dpo

    @property
    def eval_patterns(self) -> dict[str, str]:
        """`eval_sets` by name."""
        return {match["name"]: match["pattern"] for match in map(_NAMED_SET.fullmatch, self.eval_sets) if match}

    @pydantic.model_validator(mode="after")
    def _check_columns(self) -> Self:
        if self.use_sft and self.use_dpo:
            raise ValueError("use_sft and use_dpo are both set; give one. DPO reads conversations by itself")
        counts = (2, 3) if self.use_dpo else range(1, 6) if self.use_sft else (1,)
        for name in ("train_data_columns", "eval_data_columns"):
            columns = getattr(self, name) or UNNAMED
            parts = without_side_columns(columns) if self.is_tuning else columns
            if getattr(self, name) == () or (columns != UNNAMED and len(parts) not in counts):
                raise ValueError(
                    f"{name} is {list(getattr(self, name))}. Give one column, or with use_dpo=true [chosen, rejected] "
                    "or [prompt, chosen, rejected], or with use_sft=true [messages] or [question, answer]."
                )
            if self.use_sft:
                meanings_of_a_conversation(parts)  # for its refusal
        return self

    def with_absolute_paths(self) -> Self:
        as_it_is = self.dataset_path in ("", BUILTIN_DATASET)
        paths = {name: _absolute_mixture(getattr(self, name)) for name in ("grain_train_files", "grain_eval_files")}
        paths["dataset_path"] = self.dataset_path if as_it_is else storage.absolute(self.dataset_path)
        sets = tuple(f"{name}={_absolute_mixture(pattern)}" for name, pattern in self.eval_patterns.items())
        return self.model_copy(update={**paths, "eval_sets": sets})
