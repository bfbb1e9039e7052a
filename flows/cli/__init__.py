"""The `headrace` command. Each command imports what it needs only when it runs, so that help is quick."""

import gc
import importlib.metadata
import itertools
import sys
from collections.abc import Callable

import cyclopts

from flows.cli import data, model, operating, running
from flows.cli.output import Output, run_command
from tpu_jobs.protocol.host import quiet_tensorflow

app = cyclopts.App(
    name="headrace",
    version=lambda: importlib.metadata.version("headrace"),
    help="From a text dataset in a bucket to a trained language model.",
    help_epilogue=(
        "CONFIG is a YAML file or a preset, such as `demo` or `tiny`. "
        "With `--json`, standard output is one JSON object."
    ),
    usage="Usage: headrace COMMAND [CONFIG] [key=value ...] [--json]",
    default_parameter=cyclopts.Parameter(negative=()),
    help_format="markdown",
    result_action="return_value",
)
_COMMANDS: tuple[tuple[Callable[..., Output], ...], ...] = (
    (running.run, running.train, running.retrain, running.tune, running.serve, running.doctor),
    (operating.runs, operating.logs, operating.cancel, operating.sweep),
    (operating.promote, operating.quarantine, operating.audit, operating.forget, operating.prune),
    (data.discover, data.validate, data.curate, data.tokenizer, data.batches, data.inspect, data.convert),
    (model.evaluate, model.compile, model.generate, model.export),
    (running.config, running.migrate),
)
for _order, _command in enumerate(itertools.chain(*_COMMANDS)):
    app.command(_command, sort_key=_order, usage=None)


def main() -> None:
    gc.set_threshold(50_000)  # imports create many objects and no garbage
    quiet_tensorflow()
    sys.exit(run_command(app, sys.argv[1:]))
