"""All settings of a run."""

from typing import Any, Self

import pydantic
import yaml
from pydantic_core import to_jsonable_python

from configs.cloud import CloudOptions
from configs.groups import ComputeOptions, ModelOptions, OutputOptions, PipelineOptions, TrainingOptions
from configs.retraining import RetrainingOptions
from headrace import model_files, storage
from headrace.curation.options import CurationOptions
from headrace.datasets.options import DataOptions
from headrace.registry import Registry
from headrace.run_folder import RunFolder
from headrace.schema import Options, Role, added_fields, first_default, names_with
from headrace.tokenizers.options import TokenizerOptions
from headrace.validation.options import CheckOptions


def _located(name: str) -> str:
    """A champion is looked up when a run starts, which may be long after its settings were read."""
    return name and (storage.absolute(name) if Registry.named_by(name) else model_files.locate(name))


class RunConfig(Options):
    """A run's settings, in groups."""

    # Every leaf name is unique, so flat `key=value` settings work too.

    data: DataOptions = pydantic.Field(default_factory=DataOptions)
    checks: CheckOptions = pydantic.Field(default_factory=CheckOptions)
    curation: CurationOptions = pydantic.Field(default_factory=CurationOptions)
    tokenizer: TokenizerOptions = pydantic.Field(default_factory=TokenizerOptions)
    pipeline: PipelineOptions = pydantic.Field(default_factory=PipelineOptions)
    model: ModelOptions = pydantic.Field(default_factory=ModelOptions)
    training: TrainingOptions = pydantic.Field(default_factory=TrainingOptions)
    compute: ComputeOptions = pydantic.Field(default_factory=ComputeOptions)
    cloud: CloudOptions = pydantic.Field(default_factory=CloudOptions)
    retraining: RetrainingOptions = pydantic.Field(default_factory=RetrainingOptions)
    output: OutputOptions = pydantic.Field(default_factory=OutputOptions)

    @pydantic.model_validator(mode="after")
    def _check_across_groups(self) -> Self:
        if self.pipeline.pretokenize and not self.data.tokenize_train_data:
            raise ValueError("pretokenize=true needs text, but tokenize_train_data=false")
        if self.pipeline.pretokenize and self.pipeline.dataset_type == "tfds":
            raise ValueError("pretokenize=true needs dataset_type=grain")
        if self.data.use_sft and (self.pipeline.pretokenize or self.pipeline.dataset_type == "tfds"):
            raise ValueError("use_sft=true needs dataset_type=grain and pretokenize=false")
        if self.model.attention == "flash" and self.pipeline.max_target_length % 128:
            raise ValueError("attention=flash needs a max_target_length that 128 divides")
        return self

    @property
    def cache_dir(self) -> str:
        return self.output.cache_dir or f"{self.output.base_output_directory}/.cache"

    @property
    def run_folder(self) -> RunFolder:
        return RunFolder(f"{self.output.base_output_directory}/{self.output.run_name}")

    def flat(self) -> dict[str, Any]:
        return {key: value for group in self.model_dump(mode="json").values() for key, value in group.items()}

    def settings_with(self, roles: Role) -> dict[str, Any]:
        """For a fingerprint. Those at the first release's default are left out, so that a setting which a later
        release adds does not make finished work look new, and a default that it changes does."""
        values, chosen = self.flat(), {}
        by_recipe = self.model.init_scale not in (None, 1)  # then to give an earlier default differs from giving none
        for group in (getattr(self, name) for name in GROUPS):
            for key in names_with(roles, type(group)):
                value, is_optional = getattr(group, key), type(group).model_fields[key].default is None
                if is_optional and value is None:
                    continue
                if value != first_default(type(group), key) or (by_recipe and is_optional):
                    chosen[key] = values[key]
        return chosen

    def to_yaml(self) -> str:
        return yaml.safe_dump(self.model_dump(mode="json"), sort_keys=False, allow_unicode=True, width=120)

    def replace(self, **settings: Any) -> Self:
        """Changes leaves to values that are already valid."""
        groups: dict[str, Any] = {}
        for key, value in settings.items():
            group = GROUP_OF[key]
            groups[group] = groups.get(group, getattr(self, group)).model_copy(update={key: value})
        return self.model_copy(update=groups)

    def with_absolute_paths(self) -> Self:
        """Flows and jobs run in another folder than the one in which the settings were typed."""
        tokenizer, model = self.tokenizer.tokenizer_path, self.model.load_parameters_path
        state, tasks = self.model.load_full_state_path, self.training.eval_task_path
        template = self.tokenizer.chat_template_path
        return self.model_copy(update={"data": self.data.with_absolute_paths()}).replace(
            base_output_directory=storage.absolute(self.output.base_output_directory),
            cache_dir=self.output.cache_dir and storage.absolute(self.output.cache_dir),
            tokenizer_path=_located(tokenizer),
            chat_template_path=_located(template),
            load_parameters_path=_located(model),
            load_full_state_path=state and storage.absolute(state),
            publish_to=self.retraining.publish_to and storage.absolute(self.retraining.publish_to),
            eval_task_path=tasks and storage.absolute(tasks),
        )


GROUPS: dict[str, Any] = {name: field.annotation for name, field in RunConfig.model_fields.items()}
GROUP_OF: dict[str, str] = {key: name for name, group in GROUPS.items() for key in group.model_fields}


def setting_names(roles: Role) -> list[str]:
    return [key for group in GROUPS.values() for key in names_with(roles, group)]


def added_settings() -> dict[str, Any]:
    """The earlier value of each setting that a stored run may lack."""
    return {key: to_jsonable_python(value) for group in GROUPS.values() for key, value in added_fields(group).items()}
