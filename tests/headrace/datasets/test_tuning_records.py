"""Tuning data as people have it. TRL's answers for the same records are kept in tuning_shapes.json."""

import codecs
import gzip
import json
import os
import re
import subprocess
import sys

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import headrace
from headrace.tokenizers.tokenizer import with_chat
from tests.support import chat, corpus, tuning_shapes
from tests.support.tokenizers import from_hub
from tests.support.tuning_shapes import ANSWER, ASK, EARLIER, IDS, PAIR, PREFERENCES, SYSTEM, TOOLS, TUNING, WRONG

TRL = json.loads(tuning_shapes.ANSWERS.read_text())
TORCH_PYTHON = os.environ.get("HEADRACE_TORCH_PYTHON")
FILES = ["a.jsonl", "a.json", "a.parquet", "copied.parquet"]
SFT, DPO = {"use_sft": True}, {"use_dpo": True}


@pytest.fixture(scope="module")
def tokenizer():
    return with_chat(from_hub(tuning_shapes.MODEL), template=re.sub("<<|>>", "", tuning_shapes.TEMPLATE))


@pytest.fixture
def checked(tmp_path, cache_dir, monkeypatch):
    def checked(rows, file="a.jsonl", checks=None, **options):
        if file.endswith(".parquet"):
            monkeypatch.setattr("headrace.formats.parquet.SMALL_GROUP_BYTES", 1 if "copied" in file else 1 << 20)
            pq.write_table(pa.Table.from_pylist(rows), tmp_path / file)
        elif file.endswith(".json"):
            (tmp_path / file).write_text(json.dumps(rows, indent=2))
        elif rows:
            corpus.write_shard(tmp_path / file, rows, "jsonl" if "jsonl" in file else "tfrecord")
        manifest = headrace.discover(
            headrace.DataOptions(grain_train_files=tmp_path / file, **options), cache_dir=cache_dir
        )
        return headrace.validate(manifest, checks, cache_dir=cache_dir).require_ok()

    return checked


def sequences(manifest, tokenizer, split="train", length=128):
    """Each one's ids, and the places of its targets."""
    builder = headrace.PipelineBuilder(manifest, split=split).with_shift().with_batching(1, length, pack=False)
    if not manifest.train.columns.token_ids:
        builder = builder.with_tokenization(tokenizer).with_chat_template()
    found = []
    for batch in builder.build():
        own = batch["inputs_segmentation"] > 0
        ids = [int(batch["inputs"][0, 0]), *batch["targets"][own].tolist()]
        found.append([ids, (np.flatnonzero(batch["targets_segmentation"][0]) + 1).tolist()])
    return found


def pair(manifest, tokenizer, columns=None):
    builder = headrace.PipelineBuilder(manifest, columns, use_dpo=True).with_tokenization(tokenizer)
    batch = next(iter(builder.with_batching(1, 128).build()))
    ids = {side: batch[side][batch[f"{side}_segmentation"] > 0].tolist() for side in ("chosen", "rejected")}
    start = int(batch["chosen_response"][0].argmax())
    for side, own in ids.items():  # the newline after the end of a turn is never generated
        end = len(own) - (tokenizer.decode(own[-1:]) == "\n")
        assert np.flatnonzero(batch[f"{side}_response"][0]).tolist() == [*range(start, end)]
    return [ids["chosen"][:start], ids["chosen"][start:], ids["rejected"][start:]]


@pytest.mark.parametrize("shape", TUNING)
def test_a_shape_of_tuning_data_gives_trl_s_ids_and_targets_from_every_kind_of_file(checked, tokenizer, shape):
    for file in FILES:
        assert sequences(checked([TUNING[shape][0]], file, **SFT), tokenizer) == [TRL["tuning"][shape]], file


@pytest.mark.parametrize("shape", PREFERENCES)
def test_a_shape_of_preferences_gives_trl_s_ids_and_targets_from_every_kind_of_file(checked, tokenizer, shape):
    for file in FILES:
        assert pair(checked([PREFERENCES[shape][0]], file, **DPO), tokenizer) == TRL["preferences"][shape], file


@pytest.mark.slow
@pytest.mark.skipif(not TORCH_PYTHON, reason="run `make test-slow`")
def test_the_kept_answers_are_trl_s(tmp_path):
    subprocess.run([TORCH_PYTHON, "-m", "tests.support.tuning_shapes", tmp_path, tmp_path / "now.json"], check=True)
    assert json.loads((tmp_path / "now.json").read_text()) == TRL


@pytest.mark.parametrize("kind", ["tuning", "preferences"])
def test_our_own_copies_hold_every_shape_whole(checked, tokenizer, cache_dir, kind):
    shapes = {name: each[0] for name, each in (TUNING if kind == "tuning" else PREFERENCES).items()}
    rows = [row for row in shapes.values() if "input_ids" not in row]
    manifest = checked(rows, **SFT if kind == "tuning" else DPO)
    copy = headrace.curate(manifest, headrace.CurationOptions(deduplicate="exact"), cache_dir=cache_dir).manifest

    def batches(of):
        builder = headrace.PipelineBuilder(of, use_dpo=kind != "tuning").with_tokenization(tokenizer)
        built = builder.with_chat_template().with_batching(1, 128, pack=False).build()
        return {np.concatenate([*batch.values()]).tobytes() for batch in built}

    assert copy.train.format == "tfrecord" and batches(copy) == batches(manifest) and len(batches(copy)) > 6


@pytest.mark.parametrize(
    ("columns", "row"),
    [
        ("completion,prompt", {"prompt": [ASK], "completion": [ANSWER], "messages": EARLIER}),
        ("Frage,Antwort", {"Frage": ASK["content"], "Antwort": ANSWER["content"], "messages": EARLIER}),
        ("Response,Question", {"Question": ASK["content"], "Response": ANSWER["content"]}),
        ("task,context,result", {"task": "Add these.", "context": "2 and 2", "result": ANSWER["content"]}),
        ("instruction,output", tuning_shapes.ALPACA | {"output": ANSWER["content"]}),
        ("instruction,question,answer", {"instruction": "Add these.", "question": "2 and 2", "answer": "It is 4."}),
        ("prompt,chosen", {"prompt": ASK["content"], "chosen": [ASK, ANSWER]}),
        ("chosen", {"chosen": [ASK, ANSWER], "rejected": [ASK, WRONG]}),
        ("chat,definitions", {"chat": [ASK, ANSWER], "definitions": []}),
        ("tools,messages", {"messages": [ASK, ANSWER], "question": "Other?", "answer": "Other."}),
    ],
)
def test_named_columns_are_read_and_no_others(checked, tokenizer, columns, row):
    manifest = checked([row], train_data_columns=columns.split(","), **SFT)
    assert sequences(manifest, tokenizer) == [TRL["tuning"]["Alpaca"]]


def calling(call, answer):
    return {"messages": [ASK, {"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": answer}, ANSWER]}


THINKING = {"messages": chat.turns("Why?", "<think>\nHm.\n</think>\n\nSo.")}
PLAIN = {"prompt": "Be brief. Why?", "completion": " Hm, so."}
PARTS = [{"type": "reasoning", "text": "Hm."}, {"type": "text", "text": "So."}]
FOUND = [{"title": "A", "text": "one"}, {"title": "B", "text": "two"}]


@pytest.mark.parametrize(
    ("row", "plainly", "options"),
    [
        ({"question": "Why?", "reasoning": "Hm.", "answer": "So."}, THINKING, SFT),
        ({"messages": chat.turns("Why?", PARTS)}, THINKING, SFT),
        (PLAIN | {"question": "Why?", "answer": "so", "context": "Be brief."}, PLAIN, SFT),
        (PLAIN | {"system": "Be brief.", "tools": None, "reasoning": "Hm"}, PLAIN, SFT),
        ({"prompt": json.dumps([ASK]), "completion": json.dumps([ANSWER])}, {"messages": [ASK, ANSWER]}, SFT),
        ({"instruction": "a", "output": {"b": [1]}}, {"messages": chat.turns("a", '{"b": [1]}')}, SFT),
        ({"instruction": "a", "output": "false", "label": False}, {"messages": chat.turns("a", "false")}, SFT),
        (
            calling({"function": {"name": "f", "parameters": {"a": 1}}}, FOUND),
            calling({"function": {"name": "f", "arguments": {"a": 1}}}, json.dumps(FOUND)),
            SFT,
        ),
        ({"messages": EARLIER, "chat_template_kwargs": {"tools": TOOLS}}, {"messages": EARLIER, "tools": TOOLS}, SFT),
        (
            {"prompt": [SYSTEM, ASK], "chosen": [ASK, ANSWER], "rejected": [ASK, WRONG]},
            PAIR | {"prompt": [SYSTEM, ASK]},
            DPO,
        ),
        (
            {"messages": [SYSTEM, ASK, ANSWER], "prompt": "Add"} | tuning_shapes.AS_STRINGS,
            PAIR | {"prompt": [SYSTEM, ASK]},
            DPO,
        ),
        (PAIR | {"messages": EARLIER, "question": "Other?"}, PAIR, DPO | {"train_data_columns": [*PAIR]}),
    ],
)
def test_nothing_is_lost_or_doubled_where_a_record_says_it_another_way(checked, tokenizer, row, plainly, options):
    read = sequences if options == SFT else pair
    assert read(checked([row], **options), tokenizer) == read(checked([plainly], "b.jsonl", **options), tokenizer)


@pytest.mark.parametrize("shape", ["messages", "strings"])
@pytest.mark.parametrize("columns", ["chosen,rejected,prompt", "prompt,rejected,chosen", "rejected,chosen"])
def test_the_names_of_a_pair_mean_what_they_say_in_any_order(checked, tokenizer, shape, columns):
    manifest = checked([PREFERENCES[shape][0]], train_data_columns=columns.split(","), **DPO)
    assert pair(manifest, tokenizer) == TRL["preferences"][shape]
    prompt, *sides = pair(manifest, tokenizer, columns.split(","))
    assert [prompt + each for each in sides] == [
        TRL["preferences"][shape][0] + each for each in TRL["preferences"][shape][1:]
    ]


def test_ids_of_a_pair_are_known_by_their_names_too(checked):
    row = {"rejected_input_ids": [5, 7], "chosen_input_ids": [5, 6]}
    manifest = checked([row], train_data_columns=tuple(row), tokenize_train_data=False, **DPO)
    (batch,) = headrace.PipelineBuilder(manifest, use_dpo=True).with_batching(1, 2).build()
    assert (batch["chosen"].tolist(), batch["rejected"].tolist()) == ([[5, 6]], [[5, 7]])


@pytest.mark.parametrize("mark", [{"loss": False}, {"loss_weight": 0}, {"training": False}, {"masked": True}])
def test_a_turn_can_be_marked_as_no_target_in_many_ways(checked, tokenizer, mark):
    opposite = {key: not value for key, value in mark.items()}
    row = {"messages": [EARLIER[0], EARLIER[1] | mark, ASK, ANSWER | opposite]}
    assert sequences(checked([row], **SFT), tokenizer) == [TRL["tuning"]["OpenAI's weights"]]


@pytest.mark.parametrize("file", [*FILES, "a.tfrecord"])
def test_labels_are_obeyed_without_use_sft_also_with_padding_and_across_rows(checked, file):
    padded = {
        "input_ids": [*IDS, 0, 0],
        "labels": [-100] * 4 + [*IDS[4:], -100, -100],
        "attention_mask": [1] * 6 + [0, 0],
    }
    manifest = checked([padded], file, train_data_columns=["input_ids"], tokenize_train_data=False)
    assert sequences(manifest, None) == [TRL["tuning"]["labels"]]
    (step,) = headrace.PipelineBuilder(manifest, "input_ids").with_shift().with_batching(1, 3).build_steps()
    assert step.batch["targets"].tolist() == [[15, 16, 0]]
    assert (step.tally.tokens, step.tally.dropped_tokens, step.tally.documents) == (2, 3, 1)


@pytest.mark.parametrize(
    ("row", "options", "cause"),
    [
        ({"q": "a", "r": "b"}, SFT, r"Its columns are: q \(text\), r \(text\)\. Name those to read"),
        ({"question": "a", "response": "b", "answer": "c"}, SFT, "'response' and 'answer' differ"),
        ({"messages": EARLIER, "conversations": [ASK, ANSWER]}, SFT, "'messages' and 'conversations' differ"),
        ({"messages": EARLIER, "prompt": "a", "completion": "b"}, SFT, "'messages' and 'completion' differ"),
        ({"prompt": "a", "question": "b", "answer": "c"}, SFT, "'prompt' and 'question' differ"),
        ({"prompt": "a", "completion": "b", "label": False}, SFT, "its label marks an answer to avoid"),
        ({"prompt": "Read this. Why?", "question": "Why?", "answer": "c"}, SFT, "'prompt' and 'question' differ"),
        ({"problem": "a", "chosen": "Yes.", "rejected": "No."}, DPO, "has no prompt"),
        ({"problem": "a", "chosen": [ANSWER], "rejected": [WRONG]}, DPO, "has no prompt"),
        ({"a": "b"}, SFT | {"train_data_columns": ["question", "answer", "why"]}, "not one question and one answer"),
        (PAIR, SFT, "set use_dpo=true"),
        ({"messages": EARLIER}, DPO, "no chosen and rejected answer"),
        (TUNING["Dolly"][0], {"train_data_columns": ["mistyped"]}, "use_sft=true"),
        (PAIR, {}, "use_dpo=true"),
    ],
)
@pytest.mark.parametrize("file", ["a.jsonl", "a.parquet"])
def test_what_is_unknown_or_ambiguous_is_refused_with_its_columns(checked, row, options, cause, file):
    with pytest.raises(headrace.SettingsError, match=cause):
        checked([row], file, **options)


def nested(depth):
    return [nested(depth - 1)] if depth else []


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"instruction": "a", "output": ""}, "its answer is empty"),
        ({"messages": [ASK, ANSWER | {"more": nested(100)}]}, "nested deeper than the limit of 64"),
        ({"messages": chat.turns("a", [{"type": "text", "text": "b", "train": False}])}, "only a part of itself"),
        ({"messages": EARLIER, "tools": "none of them"}, "its tools are no list"),
        ({"messages": chat.turns("a" * (17 << 20), "b")}, "over the limit of 16 MiB"),
    ],
    ids=["empty", "deep", "partly", "tools", "long"],
)
def test_a_bad_record_is_named_or_skipped(checked, row, cause):
    rows = [{"messages": EARLIER}, row]
    with pytest.raises(headrace.DataError, match=f"a.json: record 2: .*{cause}"):
        checked(rows, "a.json", **SFT)
    assert checked(rows, checks=headrace.CheckOptions(on_bad_data="skip", max_bad_fraction=1), **SFT).train.records == 1


AS_IDS = {"train_data_columns": ["input_ids"], "tokenize_train_data": False}
MASKS = {"labels": [-100] * 4 + IDS[4:], "completion_mask": [0] * 4 + [1, 1], "attention_mask": [1] * 4 + [0, 0]}


@pytest.mark.parametrize("name", MASKS)
@pytest.mark.parametrize("file", ["a.jsonl", "a.json", "a.tfrecord", "packed.tfrecord"])
def test_a_mask_that_only_a_later_record_has_is_refused(checked, monkeypatch, file, name):
    if "packed" in file:
        monkeypatch.setattr(sys.modules["headrace.validation.validate"], "_PACKED_FROM_BYTES", 0)
    with pytest.raises(headrace.DataError, match=f"has '{name}' here, but not in its first record"):
        checked([{"input_ids": IDS}, {"input_ids": IDS, name: MASKS[name]}], file, **AS_IDS)


@pytest.mark.parametrize("small_bytes", [1, 1 << 20])
def test_so_are_labels_that_only_a_later_file_has(checked, tmp_path, monkeypatch, small_bytes):
    monkeypatch.setattr("headrace.formats.parquet.SMALL_GROUP_BYTES", small_bytes)
    for name, more in {"a": {}, "b": {"labels": MASKS["labels"]}}.items():
        pq.write_table(pa.Table.from_pylist([{"input_ids": IDS} | more]), tmp_path / f"{name}.parquet")
    with pytest.raises(headrace.DataError, match=r"b\.parquet.*has 'labels' here"):
        checked([], "*.parquet*", **AS_IDS)


@pytest.mark.parametrize("name", ["labels", "completion_mask"])
@pytest.mark.parametrize("file", FILES)
def test_labels_that_are_null_at_first_are_obeyed_later(checked, file, name):
    manifest = checked([{"input_ids": IDS, name: None}, {"input_ids": IDS, name: MASKS[name]}], file, **AS_IDS)
    assert sequences(manifest, None) == [[IDS, [1, 2, 3, 4, 5]], TRL["tuning"]["labels"]]


def test_labels_that_are_shifted_are_refused(checked):
    with pytest.raises(headrace.DataError, match="other ids than its own"):
        checked([{"input_ids": IDS, "labels": IDS}, {"input_ids": IDS, "labels": [*IDS[1:], -100]}], **SFT)


def test_a_very_long_message_stays_its_text(checked, cache_dir):
    messages = chat.turns("Say it.", "né " * 1_500_000)
    (document,) = corpus.texts_of(checked([{"messages": messages}], **SFT).train, cache_dir)
    assert json.loads(document[1:]) == messages


def test_files_as_people_save_them(tmp_path, checked, tokenizer):
    rows = [{"instruction": "2 + 2?", "input": None, "output": 4}, {"instruction": "Né?", "input": "x", "output": 0}]
    expected = sequences(
        checked([{"messages": chat.turns("2 + 2?", "4")}, {"messages": chat.turns("Né?\nx", "0")}], **SFT), tokenizer
    )
    with_nan = "\n".join(json.dumps(row | {"input": row["input"] or float("nan")}) for row in rows)
    saved = {
        "windows.jsonl": codecs.BOM_UTF8
        + json.dumps(rows, indent=4, ensure_ascii=False).replace("\n", "\r\n").encode(),
        "packed.json.gz": gzip.compress(json.dumps(rows).encode()),
        "nan.jsonl": with_nan.encode(),
    }
    for name, content in saved.items():
        (tmp_path / name).write_bytes(content)
        assert sequences(checked(None, name, **SFT), tokenizer) == expected, name
    assert sequences(checked(rows, "a.parquet", **SFT), tokenizer) == expected


def test_text_without_a_prompt_goes_on_in_the_next_row(checked, tokenizer):
    text = " ".join(corpus.documents(3))
    pieces = sequences(checked([{"text": text}], **SFT), tokenizer, length=16)
    assert [id for ids, _ in pieces for id in ids[1:]] == [*tokenizer.encode(text)[1:], tokenizer.eos_id]


def test_a_function_on_messages_keeps_their_tools_and_system_message(checked, tokenizer):
    manifest = checked([{"messages": [ASK, WRONG], "tools": TOOLS, "system": SYSTEM["content"]}], **SFT)
    builder = headrace.PipelineBuilder(manifest).with_tokenization(tokenizer).with_chat_template().with_batching(1, 128)
    (batch,) = builder.with_map(lambda messages: [*messages[:2], ANSWER]).build()
    assert re.search("Adds.*Be brief.*It is 4", tokenizer.decode(batch["inputs"][0]), re.DOTALL)
