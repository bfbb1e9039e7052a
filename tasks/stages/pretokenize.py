"""Stage: write the training data as token shards in the cache."""

from configs.run_config import RunConfig
from headrace.cache import Cache
from headrace.datasets.manifest import Manifest
from headrace.errors import counted
from headrace.pipeline.pretokenize import Pretokenized, pretokenize
from headrace.tokenizers.report import TokenizerReport
from tasks.reports.description import Description
from tasks.runners.stage import current_runner, stage


def _describe(result: Pretokenized) -> Description:
    headline = f"{result.tokens:,} tokens in {counted(len(result.manifest.train.shards), 'shard')}"
    counts = result.model_dump(include={"tokens", "shards_written", "skipped_records", "withheld_documents"})
    return Description(headline, counts, cached=not result.shards_written)


@stage("pretokenize", _describe)
def write_token_shards(config: RunConfig, manifest: Manifest, tokenizer: TokenizerReport) -> Pretokenized:
    fan_out = current_runner().fan_out("pretokenize", config)
    return pretokenize(manifest, tokenizer, Cache(config.cache_dir), config.checks.validation_workers, fan_out)
