"""Data that later rules read differently, and how the first release read it.

`PYTHONPATH=<that release> python tests/releases/deliveries.py` prints deliveries-1.json, which is never made again.
"""

import hashlib
import itertools
import json
import pathlib
import random
import tempfile

import pyarrow as pa
import pyarrow.parquet as pq
import tokenizers

import headrace

WORDS = ["water", "wheel", "mill", "race", "gate", "stone", "grain", "</s>"]
STEPS = 4


def _texts(count):
    rng = random.Random(count)
    return [" ".join(rng.choices(WORDS, k=rng.randint(3, 200))) for _ in range(count)]


def write(folder):
    """Each case's `DataOptions`, and a unigram tokenizer that finds `</s>` in text."""
    pieces = [("<unk>", 0), ("</s>", 0), *((f"▁{word}", -2) for word in WORDS[:-1]), *((c, -9) for c in "▁</s>")]
    made = tokenizers.Tokenizer(tokenizers.models.Unigram(pieces, 0))
    made.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace()
    made.add_special_tokens(["<unk>", "</s>"])
    made.save(str(folder / "tokenizer.json"))
    rng, texts = random.Random(0), _texts(9000)
    padded = [[*rng.choices(range(1, 9), k=size), *[0] * (20 - size)] for size in rng.choices(range(2, 20), k=300)]
    tables = {
        "wide.parquet": {"text": texts, "url": [rng.randbytes(50) for _ in texts]},
        "tiny.parquet": {"text": _texts(2)},
        "padded.parquet": {"input_ids": padded, "attention_mask": [[int(id > 0) for id in ids] for ids in padded]},
    }
    for name, columns in tables.items():
        pq.write_table(pa.table(columns), folder / name)
    ids = {"train_data_columns": ["input_ids"], "tokenize_train_data": False}
    return {
        "a rewritten shard": {"grain_train_files": str(folder / "wide.parquet")},
        "a tiny source": {"grain_train_files": f"{folder}/tiny.parquet,0.5;{folder}/wide.parquet,0.5"},
        "padded ids": {"grain_train_files": str(folder / "padded.parquet"), **ids},
    }


def builder(folder, options, **order):
    manifest = headrace.discover(headrace.DataOptions(**options))
    made = headrace.PipelineBuilder(headrace.validate(manifest, cache_dir=str(folder / "cache")).require_ok())
    if options.get("tokenize_train_data", True):
        made = made.with_tokenization(headrace.load_tokenizer(folder), add_bos=False, add_eos=False)
    return made.with_shuffling(5, **order).with_repeat().with_shift().with_batching(4, 64, lanes=2)


def digests(batches):
    return [hashlib.sha256(batch["inputs"].tobytes()).hexdigest()[:16] for batch in itertools.islice(batches, STEPS)]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        found = {}
        for case, options in write(pathlib.Path(scratch)).items():
            batches = iter(builder(pathlib.Path(scratch), options).build())
            digests(batches)
            found[case] = {"state": batches.get_state(), "next": digests(batches)}
    print(json.dumps(found))
