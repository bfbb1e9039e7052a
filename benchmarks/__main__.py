"""Runs the benchmarks, and prints each figure beside its target."""

import argparse
import pathlib
import pkgutil
import tempfile

from tests.support.offline import stay_offline

stay_offline()

from benchmarks import data  # noqa: E402

# Each is imported only when it runs, so that the GPU's suites need neither Prefect nor TensorFlow.
SUITES = {
    "validation": "validation:run",
    "pipeline": "pipeline:run",
    "buckets": "pipeline:from_buckets",
    "scale": "scale:run",
    "deliveries": "deliveries:run",
    "curation": "curation:run",
    "curation-gain": "curation_gain:run",
    "documents": "documents:run",
    "redaction": "privacy:redaction",
    "forgetting": "privacy:forgetting",
    "training": "training:run",
    "time-to-loss": "time_to_loss:run",
    "recipe": "recipe:run",
    "forecast": "forecast:run",
    "tpu-step": "tpu_step:run",
    "chat-tuning": "chat_tuning:run",
    "chat-lora": "chat_tuning:with_lora",
    "assistant": "assistant:run",
    "rehearsal": "rehearsal:run",
    "generation": "generation:run",
    "lora": "lora:run",
    "tuning-data": "tuning_data:run",
    "guards": "guards:run",
    "gate": "gate:run",
    "nights": "nights:run",
    "year": "year:run",
    "cloud": "cloud:run",
}
ON_A_GPU = {"gpu": "gpu:run", "gpu-checks": "gpu:check"}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks")
    parser.add_argument("suites", nargs="*", help=f"of {', '.join(SUITES)}, by default all; or {', '.join(ON_A_GPU)}")
    parser.add_argument("--documents", help="TFRecord files whose `text` is repeated; by default, Python's own docs")
    parser.add_argument("--work", help="a folder that keeps the generated data (10 GB) for the next run")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        corpus = data.Corpus(pathlib.Path(arguments.work or scratch).absolute(), arguments.documents)
        for name in arguments.suites or SUITES:
            print(f"\n{name}", flush=True)
            for figure in pkgutil.resolve_name(f"benchmarks.{(SUITES | ON_A_GPU)[name]}")(corpus):
                print(f"  {figure}", flush=True)


if __name__ == "__main__":
    main()
