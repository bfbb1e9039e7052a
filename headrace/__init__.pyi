from .curation.curate import curate
from .curation.options import CurationOptions
from .curation.quality.rules import Rule
from .curation.report import CurationReport, DocumentPlace, Removal, RemovedByRule
from .datasets.discovery import discover
from .datasets.manifest import Lengths, Manifest, RawIds, Shard, Source, Split
from .datasets.options import DataOptions
from .datasets.reading import ParsedSequenceExample, read_examples, read_sequence_examples
from .errors import DataError, HeadraceError, SettingsError, TransientError
from .formats.interface import Columns, Damage, Layout, Span
from .pipeline.batches import Step
from .pipeline.builder import PipelineBuilder
from .pipeline.tally import Tally
from .pipeline.tfds_builder import TfdsPipelineBuilder
from .storage.backend import File
from .tokenizers.loading import load_tokenizer
from .tokenizers.options import TokenizerOptions, TokenizerType
from .tokenizers.report import TokenizerReport
from .tokenizers.tokenizer import Tokenizer
from .tokenizers.training import train_tokenizer
from .validation.options import CheckOptions
from .validation.report import Problem, SplitStatistics, ValidationReport
from .validation.validate import validate

__all__ = [
    "CheckOptions", "Columns", "CurationOptions", "CurationReport", "Damage", "DataError", "DataOptions",
    "DocumentPlace", "File", "HeadraceError", "Layout", "Lengths", "Manifest", "ParsedSequenceExample",
    "PipelineBuilder", "Problem", "RawIds", "Removal", "RemovedByRule", "Rule", "SettingsError", "Shard", "Source",
    "Span", "Split", "SplitStatistics", "Step", "Tally", "TfdsPipelineBuilder", "Tokenizer", "TokenizerOptions",
    "TokenizerReport", "TokenizerType", "TransientError", "ValidationReport", "curate", "discover", "load_tokenizer",
    "read_examples", "read_sequence_examples", "train_tokenizer", "validate",
]  # fmt: skip
