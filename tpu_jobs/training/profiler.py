"""`profiler=xplane`: a trace of a few steps on the first host, where TensorBoard and XProf look for it."""

import logging
import pathlib
import tempfile

import jax

from configs.groups import TrainingOptions
from headrace import storage
from headrace.errors import HeadraceError
from headrace.run_folder import RunFolder

log = logging.getLogger(__name__)


class Profiler:
    """All hosts pause at the same steps, though only one traces. It counts the steps that this job has begun."""

    def __init__(self, options: TrainingOptions, folder: RunFolder, is_tracing_host: bool) -> None:
        first = options.skip_first_n_steps_for_profiler
        self._traced = range(first, first + options.profiler_steps if options.profiler else first)
        self._is_tracing_host = is_tracing_host
        self._folder = folder
        self._begun = self._first_step = 0
        self._scratch: tempfile.TemporaryDirectory[str] | None = None

    @property
    def needs_pause(self) -> bool:
        """Whether the running step has to end before the next begins, so that the trace holds only whole steps."""
        return bool(self._traced) and self._begun in (self._traced.start, self._traced.stop)

    def before_step(self, step: int) -> None:
        if self._is_tracing_host and self._traced and self._begun == self._traced.start:
            self._scratch, self._first_step = tempfile.TemporaryDirectory(prefix="headrace-trace-"), step
            options = jax.profiler.ProfileOptions()
            options.python_tracer_level = 0  # it would slow the very steps that it times
            jax.profiler.start_trace(self._scratch.name, profiler_options=options)
        self._begun += 1

    def pause(self, steps_done: int) -> None:
        """Writes the trace, if one is being taken. The tracer itself cannot write to every kind of storage."""
        if not (scratch := self._scratch):
            return
        self._scratch = None
        jax.profiler.stop_trace()
        folder = f"{self._folder.tensorboard}/plugins/profile/steps-{self._first_step}-to-{steps_done - 1}"
        try:
            with scratch:
                for file in pathlib.Path(scratch.name).rglob("*.*"):
                    storage.write(f"{folder}/{file.name}", file.read_bytes())
        except (HeadraceError, OSError) as error:  # it is not worth the training
            log.warning(f"The trace could not be written: {error}")
        else:
            log.info(f"Wrote a trace to {folder}.")

    def finish(self, steps_done: int, is_the_end: bool) -> None:
        self.pause(steps_done)
        skipped = self._traced.start
        if is_the_end and self._is_tracing_host and self._traced and self._begun <= skipped:
            log.warning(f"No trace was taken: training ended within skip_first_n_steps_for_profiler={skipped}.")
