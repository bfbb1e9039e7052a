"""The configs and splits that a Hugging Face dataset declares at the top of its README.md."""

import re
from typing import Any

import pydantic
import yaml

from headrace import storage
from headrace.errors import DataError, SettingsError, listed
from headrace.limits import MAX_CONFIG_BYTES
from headrace.storage import File

CARD_FILE = "README.md"
_HEADER = re.compile(r"\s*---[ \t]*\r?\n(.*?)^---", re.DOTALL | re.MULTILINE)
_LARGEST_HEADER = 8 * MAX_CONFIG_BYTES  # FineWeb 2 lists two thousand configs


class _SplitFiles(pydantic.BaseModel):
    split: str
    path: str | list[str]


class CardConfig(pydantic.BaseModel):
    config_name: str = "default"
    default: bool = False
    data_dir: str = ""
    data_files: str | list[str] | list[_SplitFiles] | None = None

    @property
    def patterns(self) -> dict[str, list[str]]:
        """For each split, relative to `data_dir`. Empty where the files' names are to tell."""
        files: list[Any] = [self.data_files] if isinstance(self.data_files, str) else self.data_files or []
        if files and isinstance(files[0], str):
            return {"train": files}
        return {each.split: [each.path] if isinstance(each.path, str) else each.path for each in files}


def declared_configs(card: File | None) -> dict[str, CardConfig]:
    if not card:
        return {}
    text = storage.range_reader(card)(0, _LARGEST_HEADER).decode("utf-8-sig", errors="replace")
    if not (header := _HEADER.match(text)) or not re.search(r"^configs:", header[1], re.MULTILINE):
        return {}
    try:
        # Without types, a config called `no` or `20231101.10` keeps its name.
        entries = yaml.load(header[1], getattr(yaml, "CBaseLoader", yaml.BaseLoader))["configs"] or []
        # Early cards list only the names.
        configs = [CardConfig.model_validate(each) for each in entries if not isinstance(each, str)]
    except (yaml.YAMLError, pydantic.ValidationError, RecursionError, TypeError) as error:
        reason = " ".join(str(error).split())[:200]
        raise DataError(f"The configs at the top of {card.path} cannot be read: {reason}") from error
    return {config.config_name: config for config in configs}


def chosen_config(folder: str, name: str) -> CardConfig | None:
    """The one of that name, or the default. None if the folder declares none."""
    if not (configs := declared_configs(storage.stat(f"{folder}/{CARD_FILE}"))):
        return None
    defaults = [each for each in configs.values() if each.default or each.config_name == "default" or len(configs) == 1]
    if chosen := configs.get(name) if name else next(iter(defaults), None):
        return chosen
    problem = f"has no config {name!r}" if name else "holds several configs"
    raise SettingsError(f"{folder} {problem}. Give it as dataset_path, with a dataset_name of: {listed([*configs])}.")
