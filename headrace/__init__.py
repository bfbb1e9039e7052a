"""Headrace's library: dataset discovery, validation, tokenizers and the input pipeline.

The names in `__all__` are the public API. They load on first use, so that reading records
imports neither JAX nor TensorFlow.
"""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from headrace.datasets.discovery import discover
    from headrace.datasets.manifest import Manifest, Shard, Source, Split
    from headrace.datasets.options import DataOptions
    from headrace.datasets.reading import ParsedSequenceExample, read_examples, read_sequence_examples
    from headrace.errors import DataError, HeadraceError, SettingsError, TransientError
    from headrace.formats.interface import Columns, Damage, Layout, Span
    from headrace.pipeline.batches import Step
    from headrace.pipeline.builder import PipelineBuilder
    from headrace.pipeline.tally import Tally
    from headrace.pipeline.tfds_builder import TfdsPipelineBuilder
    from headrace.storage.backend import File
    from headrace.tokenizers.loading import load_tokenizer
    from headrace.tokenizers.options import TokenizerOptions, TokenizerType
    from headrace.tokenizers.report import TokenizerReport
    from headrace.tokenizers.tokenizer import Tokenizer
    from headrace.tokenizers.training import train_tokenizer
    from headrace.validation.options import CheckOptions
    from headrace.validation.report import Problem, SplitStatistics, ValidationReport
    from headrace.validation.validate import validate

__all__ = [
    "CheckOptions", "Columns", "Damage", "DataError", "DataOptions", "File", "HeadraceError", "Layout", "Manifest",
    "ParsedSequenceExample", "PipelineBuilder", "Problem", "SettingsError", "Shard", "Source", "Span", "Split",
    "SplitStatistics", "Step", "Tally", "TfdsPipelineBuilder", "Tokenizer", "TokenizerOptions", "TokenizerReport",
    "TokenizerType", "TransientError", "ValidationReport", "discover", "load_tokenizer", "read_examples",
    "read_sequence_examples", "train_tokenizer", "validate",
]  # fmt: skip

_MODULES = {
    "datasets.discovery": ["discover"],
    "datasets.manifest": ["Manifest", "Shard", "Source", "Split"],
    "datasets.options": ["DataOptions"],
    "datasets.reading": ["ParsedSequenceExample", "read_examples", "read_sequence_examples"],
    "errors": ["DataError", "HeadraceError", "SettingsError", "TransientError"],
    "formats.interface": ["Columns", "Damage", "Layout", "Span"],
    "pipeline.batches": ["Step"],
    "pipeline.builder": ["PipelineBuilder"],
    "pipeline.tally": ["Tally"],
    "pipeline.tfds_builder": ["TfdsPipelineBuilder"],
    "storage.backend": ["File"],
    "tokenizers.loading": ["load_tokenizer"],
    "tokenizers.options": ["TokenizerOptions", "TokenizerType"],
    "tokenizers.report": ["TokenizerReport"],
    "tokenizers.tokenizer": ["Tokenizer"],
    "tokenizers.training": ["train_tokenizer"],
    "validation.options": ["CheckOptions"],
    "validation.report": ["Problem", "SplitStatistics", "ValidationReport"],
    "validation.validate": ["validate"],
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        for module, names in _MODULES.items():
            if name in names:
                return getattr(importlib.import_module(f"headrace.{module}"), name)
        raise AttributeError(f"module 'headrace' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return __all__
