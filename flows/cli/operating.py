"""Commands about runs that exist. They need only the run folders, and no Prefect."""

import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated, Any, Literal

from cyclopts import Parameter, validators

from flows.cli.output import Output, Settings, load_config, run_alone
from flows.serving.prefect_settings import apply_defaults
from headrace.errors import SettingsError, counted
from tasks.reports.description import text_table
from tasks.runners.progress import terminal_progress

if TYPE_CHECKING:
    from configs.run_config import RunConfig
    from headrace.registry import Registry

_ROWS_ON_A_TERMINAL = 40

RunArguments = Annotated[
    str, Parameter(name="RUN_DIR", help="A run's folder or name; or `[CONFIG] [key=value ...]` with its `run_name`.")
]


def _named_run(arguments: Sequence[str]) -> tuple[str, "RunConfig"]:
    """The run's path, and the settings given beside it."""
    from headrace import storage
    from headrace.registry import Registry

    first = arguments[0].strip() if arguments else ""
    if not first or any(each.startswith("run_name=") for each in arguments) or storage.stat(storage.absolute(first)):
        config = load_config(arguments)
        if not config.output.run_name:
            raise SettingsError("Name the run: give its folder, or its run_name.")
        return config.run_folder.path, config
    config = load_config(arguments[1:])
    if registry := Registry.named_by(first):
        return registry.champion_checkpoint(), config
    is_path = "/" in first or any(storage.list_folder(storage.absolute(first)))
    return storage.absolute(first) if is_path else f"{config.output.base_output_directory}/{first}", config


def runs(
    *settings: Settings, compare: Annotated[list[str] | None, Parameter(consume_multiple=True)] = None, html: str = ""
) -> Output:
    """List the runs under `base_output_directory`, or those of `model_name`, with their standing in the registry.

    Args:
        compare: Names of runs to show side by side, with the settings that differ.
        html: With `--compare`, a file for the comparison as a page, with the curves together.
    """
    from headrace import storage
    from tasks.reports import comparison
    from tpu_jobs.huggingface.sources import split_checkpoint

    if html and not compare:
        raise SettingsError("--html needs the runs to compare: headrace runs --compare A B --html FILE")
    output = load_config(settings).output
    base = output.base_output_directory
    model = output.model_name if "model_name" in output.model_fields_set else None
    names = [split_checkpoint(name.rstrip("/"))[0].path.rpartition("/")[2] for name in compare or ()]
    found = comparison.list_runs(base, names, model)
    notes = comparison.notes_on_sets(found)
    if not compare:
        lines = text_table(comparison.runs_table(found)) if found else [f"{base} holds no run."]
        return Output({"runs": found}, lines + notes)
    differing = comparison.differing_settings(found)
    page = storage.absolute(html) if html else None
    if page:
        storage.write(page, comparison.render_comparison(found, differing).encode())
        notes.append(f"Wrote {page}")
    lines = text_table(comparison.comparison_table(found, differing))
    return Output({"runs": found, "settings": differing, "html": page}, lines + notes)


def logs(
    *run: RunArguments,
    host: Annotated[int, Parameter(validator=validators.Number(gte=0))] = 0,
    follow: Annotated[bool, Parameter(negative="--no-follow")] = True,
) -> Output:
    """Print the log of a run's job, and follow it until the run ends.

    Args:
        host: Whose log. Host 0 has the steps.
        follow: Wait for more while the job is live.
    """
    from tpu_jobs.huggingface.sources import split_checkpoint
    from tpu_jobs.watching.control import log_lines

    lines = log_lines(split_checkpoint(_named_run(run)[0])[0], host, follow)
    return Output({"lines": lines}, lines, live=True)


def cancel(*run: RunArguments) -> Output:
    """Have a run's job, or a tuning's trials, save and stop, and wait until its machines are released."""
    from flows.run import record_cancellation
    from headrace import storage
    from headrace.parallel import map_in_threads
    from headrace.run_folder import RunFolder
    from tasks.trials import trial_folders
    from tpu_jobs.protocol.history import last_job
    from tpu_jobs.watching import control

    folder = RunFolder(_named_run(run)[0])
    trials = [RunFolder(path) for path in trial_folders(folder)]
    live = [each for each in trials if last_job(each) and not storage.stat(each.summary)] if trials else [folder]
    with terminal_progress("cancel"):
        stopped = sum(map_in_threads(control.cancel, live))
    fields = {"run_dir": folder.path, "cancelled": bool(stopped)}
    if not stopped:
        return Output(fields, f"{folder.path} has no live job.")
    if trials:
        return Output(fields, f"Cancelled {counted(stopped, 'trial')}. The same `headrace tune` goes on from there.")
    steps = record_cancellation(folder)
    text = f"Cancelled, with {steps:,} steps saved. Run it again under the same run_name to resume."
    return Output(fields | {"steps": steps}, text)


def _tell_of_the_champion(registry: "Registry", published: dict[str, Any] | None) -> None:
    from tasks.reports import history

    page = history.refresh(registry)
    if page and os.environ.get("PREFECT_API_URL"):
        os.environ.setdefault("PREFECT_CLIENT_MAX_RETRIES", "0")  # the change is made, whatever the server does
        apply_defaults()
        from flows.serving.housekeeping import show_champion

        show_champion(registry, page, published)


def promote(*run: RunArguments, rollback: bool = False) -> Output:
    """Make a run's model the champion, whatever its score.

    Args:
        rollback: Withdraw the champion in favour of the one before. Takes settings with `model_name`, and no run.
    """
    from headrace.registry import Registry
    from tasks.retraining.promote import promote_by_hand
    from tasks.retraining.publish import publish_champion, target_after_a_change

    if rollback:
        config = load_config(run)
        registry = Registry.of(config.output)
        records = registry.roll_back()
    else:
        path, config = _named_run(run)
        registry, records = promote_by_hand(path, config)
    assert records.champion is not None
    path = registry.checkpoint(records.champion)
    fields = {"model_name": registry.model_name, "champion": records.champion.run_name, "checkpoint": path}
    lines = [f"The champion of {registry.model_name} is now {path}"]
    publication = publish_champion(registry, target_after_a_change(registry, config))
    _tell_of_the_champion(registry, publication.news)
    lines += [f"It is published as {publication.path}"] if publication.path else []
    return Output(fields | {"published": publication.path}, lines, publication.require_done)


def quarantine(*settings: Settings, release: list[str] | None = None, add: list[str] | None = None) -> Output:
    """List the shards that retraining keeps out of the model `model_name`, and why.

    Args:
        release: Free this shard, or those in this folder. The next night trains on it.
        add: Keep this shard out, or those in this folder, as after a rollback that it caused.
    """
    from headrace.registry import Registry
    from tasks.reports import history
    from tasks.retraining import quarantine

    config = load_config(settings)
    released = [path for each in release or () for path in quarantine.release(config, each)]
    if [path for each in add or () for path in quarantine.hold_by_hand(config, each)] or released:
        history.refresh(Registry.of(config.output))
    held = quarantine.held_now(config)
    lines = [f"Released {path}" for path in released]
    lines += text_table(history.quarantine_table(held)) if held else [f"{config.output.model_name} keeps nothing out."]
    reasons = {path: each.explanation for path, each in held.items()}
    return Output({"quarantined": [*held], "reasons": reasons, "released": released}, lines)


def audit(*run: RunArguments, find: str = "", html: str = "") -> Output:
    """Show what a model and those before it were taught: each run, and each file with its hash.

    Args:
        find: A file, a folder or a pattern. Tells which of its documents were trained on, and when.
        html: A file for the whole audit as a page.
    """
    from headrace import storage
    from headrace.registry import Registry
    from tasks.privacy import audit

    is_a_champion = run and Registry.named_by(run[0])  # whose checkpoint is not needed
    with terminal_progress("audit"):
        found = audit.audit(run[0] if is_a_champion else _named_run(run)[0], find)
    lines = []
    for part in audit.describe(found).values():
        lines += [*filter(None, [part.headline]), *part.warnings]
        for table in (each for each in part.tables if each.rows):
            lines += text_table(table._replace(rows=table.rows[:_ROWS_ON_A_TERMINAL]))
            if (more := len(table.rows) - _ROWS_ON_A_TERMINAL) > 0:
                lines.append(f"and {more:,} more, which --html and --json have")
        lines.append("")
    page = storage.absolute(html) if html else None
    if page:
        storage.write(page, audit.render_audit(found).encode())
    return Output(found._asdict() | {"html": page}, [*lines, f"Wrote {page}"] if page else lines[:-1])


def forget(
    *settings: Settings,
    where: list[str] | None = None,
    files: list[str] | None = None,
    unknown: Literal["withdraw", "keep"] | None = None,
    dry_run: bool = False,
) -> Output:
    """Ban documents from the model `model_name` for good, and erase them and every model that was taught them.

    Args:
        where: Those whose records meet this condition, like `customer=acme`. Of several, all must hold.
        files: Those of this file, folder or quoted pattern, even if it has been deleted since.
        unknown: What to do with the models of which no record tells whether they were taught them.
        dry_run: Only show what it would do.
    """
    from headrace.registry import Registry
    from tasks.privacy import forget

    config = load_config(settings)
    with terminal_progress("forget"):
        done = forget.forget(config, where or (), files or (), unknown, dry_run)
    if not dry_run:
        _tell_of_the_champion(Registry.of(config.output), done.publication.news)
    fields = {key: value for key, value in done._asdict().items() if key != "publication"}
    fields |= {"published": done.publication.path, "dry_run": dry_run}
    return Output(fields, done.in_words(dry_run), done.require_served)


def prune(*settings: Settings, dry_run: bool = False) -> Output:
    """Remove the model's retraining runs beyond `keep_runs`, and the cache entries that no kept run needs.

    Args:
        dry_run: Only list them.
    """
    from headrace.registry import Registry
    from tasks.reports import history
    from tasks.retraining import prune

    with terminal_progress("prune"):
        pruned = prune.prune(config := load_config(settings), dry_run)
    if pruned.runs and not dry_run:
        history.refresh(Registry.of(config.output))
    listed = pruned.removed if dry_run else pruned.runs
    return Output(
        {"removed": pruned.removed, "bytes": pruned.bytes, "dry_run": dry_run},
        [*listed, pruned.headline],
        pruned.require_whole,
    )


def sweep(*settings: Settings, dry_run: bool = False) -> Output:
    """Release the slices in `project` and `zones`, or in the cluster, that Headrace labelled and no live run owns.

    Args:
        dry_run: Only list them.
    """
    from tasks.stages.sweep import sweep_slices

    swept, shown = run_alone(sweep_slices, load_config(settings), dry_run)
    lines = text_table(shown.tables[0]) if shown.tables else []
    return Output({"slices": [each._asdict() for each in swept.slices], "dry_run": dry_run}, lines)
