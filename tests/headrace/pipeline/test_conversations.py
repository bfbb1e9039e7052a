import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import headrace
from headrace.chat.encoder import ChatEncoder
from tests.support import chat, corpus

TEXTS = corpus.documents(240, mean_words=8)
MANY = [chat.turns(*TEXTS[at : at + 2 + 2 * (at % 3 == 0)]) for at in range(0, 236, 2)]


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    return headrace.load_tokenizer(chat.write_tokenizer(tmp_path_factory.mktemp("chat"), chat.stock("rewriting")))


def builder_of(path, tokenizer, cache_dir, checks=None, **options):
    manifest = headrace.discover(headrace.DataOptions(grain_train_files=str(path), **{"use_sft": True} | options))
    checked = headrace.validate(manifest, checks, cache_dir=cache_dir).require_ok()
    return headrace.PipelineBuilder(checked, use_dpo=options.get("use_dpo", False)).with_tokenization(tokenizer)


def sequences(steps):
    """Each conversation's ids, and which of them count."""
    found = []
    for batch in (step.batch for step in steps):
        for row, segments in enumerate(batch["inputs_segmentation"]):
            for own in (segments == number for number in range(1, segments.max() + 1)):
                assert batch["inputs_position"][row, own].tolist() == [*range(own.sum())]
                ids = [batch["inputs"][row, own][0], *batch["targets"][row, own]]
                found.append(([*map(int, ids)], [False, *(batch["targets_segmentation"][row, own] > 0).tolist()]))
    return sorted(found)


def steps_of(builder, length=512):
    return [*builder.with_chat_template().with_shift().with_batching(4, length).build_steps()]


def encoded(tokenizer, conversations, tools=()):
    encoder = ChatEncoder(tokenizer)
    return sorted(
        (one.ids.tolist(), one.is_target.tolist()) for one in (chat.encode(encoder, m, tools) for m in conversations)
    )


def test_conversations_are_packed_whole_and_every_token_is_counted(tmp_path, tokenizer, cache_dir):
    unanswered, length = chat.turns("Anybody?"), 128
    path = chat.write_lines(tmp_path / "a.jsonl", ({"messages": each} for each in (*MANY, unanswered)))
    builder, whole = builder_of(path, tokenizer, cache_dir).with_shuffling(order_version=2), encoded(tokenizer, MANY)
    short, long = ([each for each in whole if (len(each[0]) > length + 1) == side] for side in (False, True))
    steps = steps_of(builder, length)
    assert sequences(steps) == short and len(long) > 3 and len(short) > 1.3 * sum(step.tally.rows for step in steps)
    tally = headrace.Tally.of_rows(np.array([step.tally for step in steps]))
    assert (tally.documents, tally.cut_documents) == (len(MANY) + 1, len(long))
    assert tally.tokens == sum(sum(counts) for _, counts in short)
    assert tally.truncated_tokens == sum(len(ids) for ids, _ in long)
    assert tally.lone_tokens == len(encoded(tokenizer, [unanswered])[0][0])

    starts = [(ids[: length + 1], counts[: length + 1]) for ids, counts in long if any(counts[: length + 1])]
    assert sequences(steps_of(builder.with_truncation(), length)) == sorted(short + starts)


def as_sharegpt(messages):
    names = {"user": "human", "assistant": "gpt", "tool": "observation", "system": "system"}
    return [
        {"from": "function_call", "value": json.dumps(each["tool_calls"][0]["function"], ensure_ascii=False)}
        if "tool_calls" in each
        else {"from": names[each["role"]], "value": each["content"]}
        for each in messages
    ]


def in_parts(messages):
    return [
        each | {"content": [{"type": "text", "text": each["content"]}] if each["content"] else None}
        for each in messages
    ]


@pytest.mark.parametrize("form", [list, as_sharegpt, json.dumps, in_parts], ids=lambda form: form.__name__)
@pytest.mark.parametrize("file", ["a.jsonl", "a.parquet", "large.parquet"])
def test_every_way_to_hold_conversations_gives_the_same_rows(tmp_path, tokenizer, cache_dir, form, file, monkeypatch):
    conversations = [*chat.CONVERSATIONS[:4], chat.WITH_A_CALL]
    rows = [{"id": at, "chat": form(each), "tools": None} for at, each in enumerate(conversations)]
    rows[-1]["tools"] = json.dumps(chat.TOOLS) if form is as_sharegpt else chat.TOOLS
    if file == "a.jsonl":
        chat.write_lines(tmp_path / file, ({key: value for key, value in row.items() if value} for row in rows))
    else:
        monkeypatch.setattr("headrace.formats.parquet.SMALL_GROUP_BYTES", 1 if "large" in file else 1 << 20)
        pq.write_table(pa.Table.from_pylist(rows), tmp_path / file)
    builder = builder_of(tmp_path / file, tokenizer, cache_dir, train_data_columns=("chat", "tools"))
    expected = encoded(tokenizer, conversations[:-1]) + encoded(tokenizer, conversations[-1:], chat.TOOLS)
    assert sequences(steps_of(builder)) == sorted(expected)


@pytest.mark.parametrize(
    ("messages", "cause"),
    [
        ([], "it has no messages"),
        (None, "it has no messages"),
        ("Hello", "it is text"),
        (["Hello"], "message 1 is not an object"),
        ([{"content": "a"}], "message 1 has no role"),
        ([*chat.turns("a"), {"role": "asistant", "content": "b"}], "message 2 has an unknown role"),
        ([{"role": "user"}], "message 1 has no content"),
        ([{"role": "user", "content": [{"type": "image"}]}], "content that is not text"),
        ([{"role": "assistant", "tool_calls": [{"function": {}}]}], "tool call without a name"),
    ],
)
def test_a_malformed_conversation_is_named_by_file_and_line(tmp_path, tokenizer, cache_dir, messages, cause):
    path = chat.write_lines(tmp_path / "a.jsonl", ({"messages": each} for each in (*MANY[:2], messages, *MANY[2:9])))
    with pytest.raises(headrace.DataError, match=f"a.jsonl, line 3: .*{cause}"):
        builder_of(path, tokenizer, cache_dir)
    skipping = headrace.CheckOptions(on_bad_data="skip", max_bad_fraction=0.1)
    assert sequences(steps_of(builder_of(path, tokenizer, cache_dir, skipping))) == encoded(tokenizer, MANY[:9])


def test_a_wrong_column_or_mode_gets_advice(tmp_path, tokenizer, cache_dir):
    path = chat.write_lines(tmp_path / "a.jsonl", [{"talk": MANY[0]}])
    with pytest.raises(headrace.SettingsError, match=r"neither messages.*talk \(a list of objects\)"):
        builder_of(path, tokenizer, cache_dir)
    with pytest.raises(headrace.SettingsError, match="call with_chat_template"):
        builder_of(path, tokenizer, cache_dir, use_sft=False, train_data_columns=("talk",)).with_batching(1, 8).build()


def test_a_builder_takes_a_template_and_functions_on_messages_and_its_state_knows_the_template(tmp_path, tokenizer):
    path = chat.write_lines(tmp_path / "a.jsonl", ({"messages": each} for each in MANY))
    manifest = headrace.discover(headrace.DataOptions(grain_train_files=path))
    builder = (
        headrace.PipelineBuilder(manifest, "messages").with_tokenization(tokenizer).with_shift().with_batching(2, 512)
    )
    changed = builder.with_filter(lambda messages: len(messages) == 4).with_map(lambda messages: messages[2:])
    steps = changed.with_chat_template().build_steps()
    assert sequences(steps) == encoded(tokenizer, [each[2:] for each in MANY if len(each) == 4])

    (tmp_path / "own.jinja").write_text(chat.stock("headers"))
    own, by_text, by_path = (
        iter(builder.with_chat_template(each).build()) for each in (None, chat.stock("headers"), tmp_path / "own.jinja")
    )
    assert next(by_text)["inputs"][0, 0] == tokenizer.bos_id
    by_path.set_state(by_text.get_state())
    assert (next(by_path)["targets_segmentation"] == next(by_text)["targets_segmentation"]).all()
    with pytest.raises(headrace.SettingsError, match="another pipeline"):
        own.set_state(by_text.get_state())


PROMPT = chat.turns("Hi", "Hello", "Which?", system="Be brief.")
GOOD, BAD = ([{"role": "assistant", "content": text}] for text in ("This one.", "This other, longer one."))


@pytest.mark.parametrize(
    "row",
    [
        {"chosen": PROMPT + GOOD, "rejected": PROMPT + BAD},
        {"prompt": PROMPT, "chosen": GOOD, "rejected": BAD},
        {"prompt": PROMPT, "chosen": PROMPT + GOOD, "rejected": PROMPT + BAD},
        {"prompt": "Which?", "chosen": PROMPT + GOOD, "rejected": PROMPT + BAD},
        {"prompt": PROMPT, "chosen": GOOD[0]["content"], "rejected": BAD[0]["content"]},
    ],
)
@pytest.mark.parametrize("file", ["a.jsonl", "a.parquet"])
def test_preference_pairs_of_messages_score_only_the_turns_after_the_prompt(tmp_path, tokenizer, cache_dir, row, file):
    chat.write_lines(tmp_path / "a.jsonl", [row])
    pq.write_table(pa.Table.from_pylist([row]), tmp_path / "a.parquet")
    options = {"use_sft": False, "use_dpo": True, "train_data_columns": tuple(row)}
    (batch,) = builder_of(tmp_path / file, tokenizer, cache_dir, **options).with_batching(1, 128).build()
    encoder = ChatEncoder(tokenizer)
    for side, answer in (("chosen", GOOD), ("rejected", BAD)):
        assert (
            batch[side][batch[f"{side}_segmentation"] > 0].tolist()
            == chat.encode(encoder, PROMPT + answer).ids.tolist()
        )
        scored = encoder.decode(batch[side][batch[f"{side}_response"] > 0])
        assert scored == f"<think>\n\n</think>\n\n{answer[0]['content']}<|im_end|>"


def test_a_pair_that_is_cut_keeps_its_bos_and_its_answers(tmp_path, tokenizer, cache_dir):
    path = chat.write_lines(tmp_path / "a.jsonl", [{"prompt": "word " * 99, "chosen": GOOD, "rejected": BAD}])
    options = {"use_sft": False, "use_dpo": True, "train_data_columns": ("prompt", "chosen", "rejected")}
    builder = builder_of(path, tokenizer, cache_dir, **options).with_chat_template(chat.stock("headers"))
    (batch,) = builder.with_truncation().with_batching(1, 48).build()
    assert batch["rejected"][0, 0] == tokenizer.bos_id and batch["rejected_segmentation"].all()
    assert tokenizer.decode(batch["rejected"][batch["rejected_response"] > 0]) == BAD[0]["content"]
