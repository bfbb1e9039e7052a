"""The tiny history that each release leaves as a fixture: `python -m tests.releases.story OUT.tar.gz`.

It is made in the emulator's bucket, whose paths and stamps are the same on any machine, so that its cache can be hit.
"""

import io
import os
import random
import sys
import tarfile
import tempfile

ROOT = "gs://bucket/release"
SETTINGS = {
    "dataset_path": f"{ROOT}/data",
    "base_output_directory": f"{ROOT}/runs",
    "vocab_size": 300,
    "tokenizer_algorithm": "bpe",
    "base_emb_dim": 8,
    "base_num_query_heads": 2,
    "head_dim": 4,
    "base_mlp_dim": 8,
    "max_target_length": 32,
    "data_lanes": 2,
    "pretokenize": True,
    "enable_tensorboard": False,
    "sample_prompt": "",
}

# Since 0.2.0 a first candidate has to beat guessing, which takes a higher rate in four steps.
NIGHT = SETTINGS | {"learning_rate": 0.05}


def documents(count, seed):
    rng = random.Random(seed)
    words = ["water", "wheel", "mill", "race", "gate", "stone", "grain", "flour", "turns", "feeds", "the", "slowly"]
    return [" ".join(rng.choices(words, k=rng.randint(3, 40))) for _ in range(count)]


def files_under(folder):
    from headrace import storage

    listing = storage.list_folder(folder)
    yield from (file.path for file in listing.files)
    for name in set(listing.folders) - {"xla"}:  # JAX's own cache, which is tied to its version
        yield from files_under(f"{folder}/{name}")


def _write(out, emulator, scratch):
    from headrace import storage
    from tests.releases import second_story, third_story
    from tests.support import corpus
    from tests.support.commands import headrace

    splits = {"train": documents(80, 0), "validation": documents(10, 1)}
    corpus.write_dataset(f"{scratch}/data/corpus/1.0.0", splits, shards=2, compression="GZIP")
    emulator.upload(f"{scratch}/data", f"{ROOT}/data")
    assert headrace("retrain", "tiny", **NIGHT, steps=4).ok()["promotion"] == "promoted"
    for name, steps in (("stopped", 3), ("whole", 6)):
        headrace("train", "tiny", **SETTINGS, steps=steps, learning_rate_schedule_steps=6, run_name=name).ok()
    second_story.tell(emulator, scratch)
    third_story.tell(emulator, scratch)
    with tarfile.open(out, "w:gz") as archive:
        for path in sorted(files_under(ROOT)):
            if not path.endswith("/launch.json"):  # it names this machine, and is only read while its job is live
                member = tarfile.TarInfo(path.removeprefix(f"{ROOT}/"))
                member.size = len(content := storage.read(path))
                archive.addfile(member, io.BytesIO(content))


if __name__ == "__main__":
    from tests.support.bucket import Emulator
    from tests.support.offline import stay_offline

    stay_offline()
    with tempfile.TemporaryDirectory() as scratch:
        emulator = Emulator(scratch)
        os.environ.update(emulator.environment)
        try:
            _write(sys.argv[1], emulator, scratch)
        finally:
            emulator.stop()
