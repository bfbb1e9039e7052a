"""Each source and each set is text or conversations by its own columns."""

import numpy as np
import pytest

import headrace
from tests.support import chat, corpus, pages
from tests.support.assistant import exchanges, write_chats

TEXTS = [pages.prose(f"page {at}", 6) for at in range(60)]


@pytest.fixture
def find(tmp_path, cache_dir):
    corpus.write_shard(tmp_path / "docs/a.parquet", TEXTS, "parquet")
    write_chats(tmp_path / "chats/a.jsonl", exchanges(80, 0))

    def find(**options):
        options = {"grain_train_files": f"{tmp_path}/docs,0.5;{tmp_path}/chats,0.5"} | options
        found = headrace.discover(headrace.DataOptions(**options), cache_dir=cache_dir)
        return headrace.validate(found, cache_dir=cache_dir).require_ok()

    return find


def targets(manifest, tokenizer, split="train"):
    """Each source's, in one order."""
    builder = headrace.PipelineBuilder(manifest, split=split).with_tokenization(tokenizer)
    builder = builder.with_chat_template() if dict(manifest.splits())[split].kind == "conversations" else builder
    found = [
        each["targets"][each["targets_segmentation"] > 0] for each in builder.with_shift().with_batching(4, 64).build()
    ]
    return sorted(np.concatenate(found).tolist())


def test_a_mixture_has_the_targets_that_each_source_has_alone_and_its_holdout_is_two_sets(find, tmp_path):
    tokenizer = headrace.load_tokenizer(chat.write_tokenizer(tmp_path / "tokenizer", chat.stock("headers")))
    both = find(holdout_fraction=0.2)
    documents = find(grain_train_files=tmp_path / "docs", holdout_fraction=0.2)
    conversations = find(grain_train_files=tmp_path / "chats", holdout_fraction=0.2, use_sft=True)
    assert targets(both, tokenizer) == sorted(targets(documents, tokenizer) + targets(conversations, tokenizer))
    assert {name: each.kind for name, each in both.eval_sets.items()} == {
        "eval": "text",
        "eval-conversations": "conversations",
    }
    assert targets(both, tokenizer, "eval") == targets(documents, tokenizer, "eval")
    assert targets(both, tokenizer, "eval-conversations") == targets(conversations, tokenizer, "eval")


def test_a_named_column_says_which_is_which_and_a_record_with_text_stays_text(find, tmp_path):
    chat.write_lines(tmp_path / "body.jsonl", [{"body": "A page."}])
    chat.write_lines(tmp_path / "dialog.jsonl", [{"dialog": chat.turns("a", "b")}])
    chat.write_lines(tmp_path / "both.jsonl", [{"text": "a b", "messages": chat.turns("a", "b")}])

    def kinds(files, **options):
        train = find(grain_train_files=";".join(f"{tmp_path}/{each},1" for each in files), **options).train
        return [train.kind_of(each) for each in train.sources]

    assert kinds(["chats", "body.jsonl"], train_data_columns=["body"]) == ["conversations", "text"]
    assert kinds(["docs", "dialog.jsonl"], train_data_columns=["dialog"]) == ["text", "conversations"]
    assert kinds(["both.jsonl", "chats"]) == ["text", "conversations"]
    with pytest.raises(headrace.SettingsError, match="body.jsonl has no column 'text'"):
        kinds(["body.jsonl", "docs"])
    sets = find(grain_train_files=tmp_path / "docs", eval_sets=[f"a={tmp_path}/chats"]).eval_sets
    assert sets["a"].kind == "conversations"


def test_only_true_copies_of_a_conversation_go(find, tmp_path, cache_dir):
    rules, passage, answer = (pages.prose(name, 30) for name in ("rules", "passage", "answer"))
    rows = [
        chat.turns(f"{passage} Who wrote it?", answer, system=rules),
        chat.turns(f"{passage.upper()} Who wrote it?", answer),  # the copy
        chat.turns(f"{passage} Who wrote it?", "Nobody knows that."),
        chat.turns(f"{passage} Please translate all of this into plain modern French for me.", answer),
        chat.turns("Order 12 chairs for the office in Lisbon.", "I have ordered 12 chairs.", system=rules),
        chat.turns("Order 13 chairs for the office in Lisbon.", "I have ordered 13 chairs.", system=rules),
        chat.turns(TEXTS[0], "Yes."),
        chat.turns("What does the page say?", f"It says: {TEXTS[59]}"),  # which is held out
    ]
    chat.write_lines(tmp_path / "chats/a.jsonl", ({"messages": each} for each in rows))
    corpus.write_shard(tmp_path / "docs/a.parquet", [*TEXTS[:50], "Home | Cart", pages.prose("held", 9)], "parquet")
    held_out = [chat.turns("Say it.", pages.prose("held", 9), system=rules), chat.turns("And this?", TEXTS[59])]
    sets = [f"held={chat.write_lines(tmp_path / 'held.jsonl', ({'messages': each} for each in held_out))}"]
    options = headrace.CurationOptions(deduplicate="near", decontaminate=True, quality_filters=["c4"])
    report = headrace.curate(find(eval_sets=sets), options, cache_dir=cache_dir)
    assert [each.shards[0].records for each in report.manifest.train.sources] == [50, 6]
    assert (report.removed["near_duplicate"], report.removed["contaminated:held"]) == (1, 2)
    with pytest.raises(headrace.SettingsError, match="cannot be written as one dataset"):
        report.write_dataset(str(tmp_path / "out"), "both")


@pytest.mark.parametrize("name", ["0.jsonl", "0.jsonl.gz"])
def test_a_damaged_first_shard_does_not_change_the_kind_of_its_source(name, tmp_path, cache_dir):
    write_chats(tmp_path / "chats/a.jsonl", exchanges(8, 0))
    (tmp_path / "chats" / name).write_text('{"messages": [{"role": "us')
    train = headrace.discover(headrace.DataOptions(grain_train_files=tmp_path / "chats"), cache_dir=cache_dir).train
    assert (train.kind, train.has_messages) == ("conversations", True)
