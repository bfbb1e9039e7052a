"""Stage: write the training data as token shards in the cache."""

from configs.run_config import RunConfig
from headrace.cache import Cache
from headrace.datasets.manifest import Manifest
from headrace.errors import counted
from headrace.pipeline.pretokenize import pretokenize
from headrace.pipeline.tally import Tally
from headrace.tokenizers.report import TokenizerReport
from tasks.planning.job import PreparedData
from tasks.reports.description import Description
from tasks.runners.stage import current_runner, stage


@stage("pretokenize")
def write_token_shards(config: RunConfig, text: Manifest, report: TokenizerReport) -> tuple[PreparedData, Description]:
    workers, fan_out = config.checks.validation_workers, current_runner().fan_out("pretokenize", config)
    stored, tally, written = pretokenize(text, report, Cache(config.cache_dir), workers, fan_out)
    left_out = {"skipped_records": tally.skipped_records, "withheld_documents": tally.withheld_documents}
    headline = f"{tally.tokens:,} tokens in {counted(len(stored.train.shards), 'shard')}"
    description = Description(headline, {"tokens": tally.tokens, **left_out, "shards_written": written}, not written)
    return PreparedData(text, stored, report, left_out=Tally(**left_out)), description
