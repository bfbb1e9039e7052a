"""What it costs to read tuning data and put it through a template, at the usual size and at ten times that."""

import json
import pathlib
import time
from collections.abc import Iterator

import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.data import Corpus
from benchmarks.deliveries import command
from benchmarks.measuring import Figure, Measures, measure, tree_cpu_seconds

_MODEL, _EXCHANGES, _RECORDS = "HuggingFaceTB/SmolLM2-135M-Instruct", 1200, 1000


def prepared(path: str, output: str) -> Measures:
    """Every stage before the job, and one epoch of batches."""
    settings = ["use_sft=true", f"tokenizer_path={_MODEL}", f"grain_train_files={path}", "global_batch_size=8"]
    before = tree_cpu_seconds()
    done = command("batches", *settings, f"base_output_directory={output}")
    return {"cpu": tree_cpu_seconds() - before, "peak_mb": done["peak_mb"], "documents": done["documents"]}


def encoding(path: str, is_ours: bool) -> Measures:
    """transformers only renders and tokenizes, since this template marks no targets."""
    import transformers

    import headrace
    from headrace.chat.encoder import ChatEncoder
    from headrace.datasets.tuning_records import Conversation

    chats = [json.loads(line)["messages"] for line in pathlib.Path(path).read_text().splitlines()]
    ours, theirs = ChatEncoder(headrace.load_tokenizer(_MODEL)), transformers.AutoTokenizer.from_pretrained(_MODEL)
    started = time.process_time()
    for messages in chats:
        ours.encode(Conversation.of(messages)) if is_ours else theirs.apply_chat_template(messages)
    return {"cpu": time.process_time() - started}


def _write(path: pathlib.Path, texts: list[str], records: int, exchanges: int) -> str:
    def message(record: int, at: int) -> dict[str, str]:
        words = texts[(record + at) % len(texts)][: 60 if exchanges > 10 else 300]
        return {"role": ("user", "assistant")[at % 2], "content": f"{record} {words}"}

    rows = [{"messages": [message(record, at) for at in range(2 * exchanges)]} for record in range(records)]
    rows.append({"messages": [message(-1, at) for at in range(2)]})  # so that something fits a row
    if path.suffix == ".parquet":
        pq.write_table(pa.Table.from_pylist(rows), path)
    else:
        path.write_text(json.dumps(rows) if path.suffix == ".json" else "\n".join(map(json.dumps, rows)))
    return str(path)


def run(corpus: Corpus) -> Iterator[Figure]:
    (folder := pathlib.Path(corpus.empty_folder("tuning-data"))).mkdir(parents=True)
    cases = {"exchanges in a conversation": (".jsonl", (1, _EXCHANGES), (1, 10 * _EXCHANGES))}
    for suffix in (".jsonl", ".json", ".parquet"):
        cases[f"records in {suffix}"] = suffix, (_RECORDS, 2), (10 * _RECORDS, 2)
    for name, (suffix, *sizes) in cases.items():
        paths = [
            _write(folder / f"{records}-{turns}{suffix}", corpus.texts, records, turns) for records, turns in sizes
        ]
        usual, large = (measure(prepared, path, corpus.empty_folder("runs"), cores=1) for path in paths)
        assert large["documents"] == sizes[1][0] + 1
        for key, what, unit in (("cpu", "CPU time", "s"), ("peak_mb", "Peak memory", "MB")):
            detail = f"{large[key]:.0f} against {usual[key]:.0f} {unit}"
            yield Figure(f"{what}, ten times the {name}", large[key] / usual[key], at_most=10, detail=detail)
    ours, theirs = (measure(encoding, f"{folder}/{_RECORDS}-2.jsonl", side, cores=1)["cpu"] for side in (True, False))
    detail = f"{_RECORDS / ours:,.0f} conversations a second"
    yield Figure("Encoding with targets and the check, CPU time over transformers'", ours / theirs, detail=detail)
