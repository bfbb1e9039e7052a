"""Stage: resolve the dataset to a manifest."""

from configs.run_config import RunConfig
from headrace.cache import Cache
from headrace.datasets.discovery import discover_all, discover_eval_sets
from headrace.datasets.manifest import Manifest, Shard
from headrace.errors import counted
from headrace.formats import DOCUMENTS
from headrace.registry import Registry
from tasks.reports.description import Description, Table
from tasks.runners.stage import stage
from tasks.starting.starting_point import data_rules, stored_splits
from tasks.starting.withholding import require_same_holdout

_LISTED_SHARDS = 50


def _name(shard: Shard) -> str:
    first, *others = shard.delivered_files
    return f"{first.name} to {others[-1].name}" if others else first.name


def _describe(manifest: Manifest) -> Description:
    shards = [(role, shard) for role, split in manifest.splits() for shard in split.shards]
    size = sum(shard.stored_bytes for shard in manifest.train.shards)
    splits = [(role, each.name, each.format, len(each.shards), each.records) for role, each in manifest.splits()]
    files = [[role, _name(shard), shard.stored_bytes, shard.records] for role, shard in shards[:_LISTED_SHARDS]]
    if len(shards) > len(files):
        files.append(["", f"and {len(shards) - len(files):,} more", "", ""])
    held_out = len(shards) - len(manifest.train.shards)
    evaluation = f"{counted(held_out, 'shard')} for evaluation" if manifest.eval_sets else "no evaluation data"
    tables = [Table(("Role", "Data", "Format", "Shards", "Records"), splits)]
    tables.append(Table(("Role", "Shard", "Bytes", "Records"), files))
    count = len(manifest.train.shards)
    found = counted(count, f"{manifest.train.format} shard")
    if manifest.train.format == DOCUMENTS:
        found = counted(manifest.train.records or 0, "document")
    headline = f"{found} of {size / 1e6:,.1f} MB, {evaluation}"
    headline = headline if manifest.train.sources else evaluation
    counts: dict[str, object] = {"shards": count, "bytes": size, "fingerprint": manifest.fingerprint}
    if shapes := {role: "; ".join(split.shapes) for role, split in manifest.splits() if split.shapes}:
        counts["shapes"] = shapes
        headline += f"; {next(iter(shapes.values()))}"
        tables.insert(1, Table(("Role", "Shape"), [*shapes.items()]))
    return Description(headline, counts, tables=tables, warnings=manifest.notes)


def _with_ban(config: RunConfig, manifest: Manifest) -> Manifest:
    """Whatever reads data for this model leaves out what it has had to forget."""
    registry = Registry.of(config.output)
    ban = registry.ban_path(registry.read())
    return manifest.read_with(ban=ban) if ban else manifest


@stage("discover")
def discover_dataset(config: RunConfig) -> tuple[Manifest, Description]:
    # Missing shards are left for validation, which reports them with every other problem.
    manifest = discover_all(config.data, Cache(config.cache_dir), stored_splits(config))
    manifest = _with_ban(config, manifest.with_rules(data_rules(config)))
    return manifest, _describe(manifest)


@stage("discover")
def discover_sets(config: RunConfig) -> tuple[Manifest, Description]:
    """Only the evaluation data."""
    manifest = _with_ban(config, discover_eval_sets(config.data, Cache(config.cache_dir)))
    require_same_holdout(config, manifest)
    return manifest, _describe(manifest)
