"""Hands a trained model to a server. This file imports no JAX."""

from configs.retraining import ExportFormat
from tpu_jobs.huggingface.adapters import ADAPTER_CONFIG

GGUF_FILE = "model.gguf"
HIDDEN_PREFIX = ".export-"  # of the folder in which an export is made
# Without it a folder does not load, so it comes last.
LAST_FILE: dict[ExportFormat, str] = {"safetensors": "config.json", "adapter": ADAPTER_CONFIG, "gguf": GGUF_FILE}
