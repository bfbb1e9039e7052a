"""Where a run's model came from, as its folder tells."""

from headrace.datasets.manifest import Manifest
from headrace.stores.candidates import Lineage
from headrace.stores.run_folder import RunFolder
from tpu_jobs.records.run_record import RunRecord


def lineage_of(folder: RunFolder) -> Lineage:
    record, manifest = RunRecord.load(folder.record), Manifest.load(folder.manifest)
    return Lineage(
        data=manifest.train.name,
        data_fingerprint=manifest.content_fingerprint,
        tokenizer_fingerprint=record.tokenizer_fingerprint,
        code_version=record.code_version,
        parent=record.settings["load_full_state_path"] or record.settings["load_parameters_path"],
        settings=record.settings,
    )
