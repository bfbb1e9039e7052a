"""A run's model on this machine's devices, to sample from or to export."""

import jax

from headrace.errors import SettingsError
from headrace.tokenizers.loading import load_tokenizer
from tpu_jobs.exchange.sources import open_run
from tpu_jobs.exchange.weight_loading import load_weights
from tpu_jobs.model.decoder import Runtime
from tpu_jobs.model.mesh import create_mesh
from tpu_jobs.model.sampling import Continuation, Sampler


class TrainedModel:
    def __init__(self, run_dir: str) -> None:
        self.run = open_run(run_dir)
        self.shape, self.settings = self.run.record.architecture, self.run.record.settings
        self.tokenizer = load_tokenizer(self.run.folder.tokenizer) if self.run.record.tokenizer_fingerprint else None
        self._mesh = create_mesh((1, -1, 1), jax.devices())
        self.weights = load_weights(self.run.checkpoint, self.shape, self._mesh)

    def continue_text(self, prompt: str, max_tokens: int, temperature: float, seed: int) -> Continuation:
        if not self.tokenizer:
            raise SettingsError(
                f"{self.run.folder.path} trained on token ids with no tokenizer_path, so it cannot read a prompt."
            )
        sampler = Sampler(self.shape, Runtime(self._mesh), self.tokenizer, self.settings["add_bos"])
        return sampler.continue_text(self.weights, prompt, max_tokens, temperature, seed)
