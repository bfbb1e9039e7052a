"""Headrace's library: dataset discovery, validation, tokenizers and the input pipeline.

The names in `__all__` are the public API. They load on first use, so that reading records
imports neither JAX nor TensorFlow.
"""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from headrace.datasets.discovery import discover
    from headrace.datasets.manifest import Manifest
    from headrace.datasets.options import DataOptions
    from headrace.datasets.reading import read_examples, read_sequence_examples
    from headrace.errors import DataError, HeadraceError, SettingsError, TransientError
    from headrace.pipeline.builder import PipelineBuilder
    from headrace.pipeline.tfds_builder import TfdsPipelineBuilder
    from headrace.tokenizers.loading import load_tokenizer
    from headrace.tokenizers.options import TokenizerOptions, TokenizerType
    from headrace.tokenizers.training import train_tokenizer
    from headrace.validation.options import CheckOptions
    from headrace.validation.validate import validate

__all__ = [
    "CheckOptions",
    "DataError",
    "DataOptions",
    "HeadraceError",
    "Manifest",
    "PipelineBuilder",
    "SettingsError",
    "TfdsPipelineBuilder",
    "TokenizerOptions",
    "TokenizerType",
    "TransientError",
    "discover",
    "load_tokenizer",
    "read_examples",
    "read_sequence_examples",
    "train_tokenizer",
    "validate",
]

_MODULES = {
    "datasets.discovery": ["discover"],
    "datasets.manifest": ["Manifest"],
    "datasets.options": ["DataOptions"],
    "datasets.reading": ["read_examples", "read_sequence_examples"],
    "errors": ["DataError", "HeadraceError", "SettingsError", "TransientError"],
    "pipeline.builder": ["PipelineBuilder"],
    "pipeline.tfds_builder": ["TfdsPipelineBuilder"],
    "tokenizers.loading": ["load_tokenizer"],
    "tokenizers.options": ["TokenizerOptions", "TokenizerType"],
    "tokenizers.training": ["train_tokenizer"],
    "validation.options": ["CheckOptions"],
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
