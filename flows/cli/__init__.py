"""The `headrace` command. Each command imports what it needs only when it runs, so that help is quick."""

import gc
import sys
from collections.abc import Callable

import cyclopts

from flows.cli import data_commands, model_commands, operating_commands, run_commands, settings_commands
from flows.cli.output import Output, run_command

app = cyclopts.App(
    name="headrace",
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
_COMMANDS: dict[str, Callable[..., Output]] = {
    "run": run_commands.run,
    "train": run_commands.train,
    "retrain": run_commands.retrain,
    "serve": run_commands.serve,
    "runs": operating_commands.runs,
    "logs": operating_commands.logs,
    "cancel": operating_commands.cancel,
    "promote": operating_commands.promote,
    "sweep": operating_commands.sweep,
    "discover": data_commands.discover,
    "validate": data_commands.validate,
    "tokenizer": data_commands.tokenizer,
    "batches": data_commands.batches,
    "inspect": data_commands.inspect,
    "convert": data_commands.convert,
    "compile": model_commands.compile_step,
    "generate": model_commands.generate,
    "export": model_commands.export,
    "config": settings_commands.config,
    "migrate": settings_commands.migrate,
}
for _order, (_name, _command) in enumerate(_COMMANDS.items()):
    app.command(_command, name=_name, sort_key=_order, usage=None)


def main() -> None:
    gc.set_threshold(50_000)  # imports create many objects and no garbage
    sys.exit(run_command(app, sys.argv[1:]))
