import gzip
import os
from unittest import mock

import pytest

import headrace
from headrace import storage
from headrace.formats import documents
from tests.support import corpus, pages
from tests.support.in_process import headrace_in_process
from tests.support.nights import error_pages, trained_on

PAGE = """<!DOCTYPE html><html><head><title>Tab</title><style>p { color: red }</style><script>track()</script>
</head><body>
<nav><a href="/">Home</a> <a href="/pricing">Pricing</a></nav>
<main><h1 id="search">Searching</h1><p>Fish &amp; chips cost <b>5</b>&nbsp;€.</p>
<aside>Mind the gap.</aside><div role="tabpanel" hidden>The other tab.</div>
<ul><li>First step</li><li>Second step</li></ul>
<table><tr><th><p>Plan</p></th><th>Seats</th></tr><tr><td>Team</td><td>12</td></tr></table>
<pre><code>def f():
    return 1 &lt; 2</code></pre></main><footer>All rights reserved</footer></body></html>"""


def write(folder, files):
    for name, content in files.items():
        storage.write(f"{folder}/{name}", content if isinstance(content, bytes) else content.encode())


def checked(folder, cache, key="dataset_path", checks=None, **options):
    manifest = headrace.discover(headrace.DataOptions(**{key: folder}, **options), cache_dir=cache)
    return headrace.validate(manifest, checks, cache_dir=cache)


def texts_in(*arguments, **options):
    return corpus.texts_of(checked(*arguments, **options).require_ok().train, None)


def many(count):
    return {f"part-{at % 7}/{at}.md": f"page{at} {pages.prose(at, 4)}" for at in range(count)}


def test_a_page_gives_its_main_text_with_headings_tables_and_code(tmp_path, cache_dir):
    write(tmp_path / "docs", {"a.html": PAGE})
    (text,) = texts_in(tmp_path / "docs", cache_dir)
    assert text.startswith("Searching\n") and "def f():\n    return 1 < 2" in text and "Second step" in text
    assert "Fish & chips cost 5" in text and ["Team", "12"] in [line.split() for line in text.split("\n")]
    assert "Mind the gap." in text and "The other tab." in text
    assert not any(each in text for each in ("Pricing", "track", "color", "reserved", "<p>"))


@pytest.mark.parametrize("key", ["dataset_path", "grain_train_files"])
def test_files_as_people_save_them_at_any_depth(tmp_path, cache_dir, key):
    wanted = {
        "README.md": b"\xef\xbb\xbfone\r\nline\r\n",
        "a b/c[1]/deep/ü.TXT": "two",
        "testing/x.rst": "three",
        "changelog.md.gz": gzip.compress(b"four"),
        "old.htm": '<meta charset="iso-8859-1"><p>café five</p>'.encode("latin-1"),
    }
    others = [".git/x.md", "._README.md", "logo.png", "x.css", "search.json", "_sources/x.rst.txt", "a.md~"]
    write(tmp_path / "docs", wanted | dict.fromkeys(others, "{}"))
    os.symlink(tmp_path / "docs", tmp_path / "docs/testing/circle")
    assert sorted(texts_in(tmp_path / "docs", cache_dir, key)) == ["café five", "four", "one\nline\n", "three", "two"]


def test_a_pattern_a_slice_and_folders_named_as_splits(tmp_path, cache_dir):
    write(tmp_path / "docs", {"train/a.md": "a", "train/b.txt": "b", "train/c.md": "c", "validation/d.md": "d"})
    assert corpus.texts_of(checked(tmp_path / "docs", cache_dir).manifest.eval, None) == ["d"]
    assert texts_in(tmp_path / "docs", cache_dir, train_split="train[1:]") == ["b", "c"]
    assert texts_in(tmp_path / "docs/**/*.md", cache_dir, "grain_train_files") == ["a", "c", "d"]


def test_a_folder_of_shards_with_notes_stays_one_unless_documents_are_asked_for(tmp_path, cache_dir):
    corpus.write_shard(tmp_path / "data/a.jsonl", ["record"], "jsonl")
    write(tmp_path / "data", {"README.md": "about", "NOTES.md": "notes"})
    assert texts_in(tmp_path / "data", cache_dir, "grain_train_files") == ["record"]
    assert texts_in(tmp_path / "data", cache_dir, grain_file_type="documents") == ["notes", "about"]


@pytest.mark.parametrize(
    ("name", "content", "kind"),
    [
        ("bad.txt", "café".encode("latin-1"), "not_text"),
        ("bad.md", "wide".encode("utf-16-le"), "not_text"),
        ("bad.md.gz", gzip.compress(os.urandom(999))[:500], None),
        ("bad.md", b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n", "not_downloaded"),
    ],
)
def test_a_file_that_cannot_be_read_is_damage_with_its_name(tmp_path, cache_dir, name, content, kind):
    write(tmp_path / "docs", many(300) | {f"part-3/{name}": content})
    for validation in ("full", "quick"):
        (error,) = checked(tmp_path / "docs", cache_dir, checks=headrace.CheckOptions(validation=validation)).errors
        assert error.file == f"{tmp_path}/docs/part-3/{name}" and kind in (None, error.kind)
    skipping = checked(tmp_path / "docs", cache_dir, checks=headrace.CheckOptions(on_bad_data="skip"))
    assert (skipping.records, skipping.ok) == (300, kind != "not_downloaded")


def test_a_stray_shard_is_refused_while_runs_and_packages_beside_the_documents_are_left_out(tmp_path, cache_dir):
    run = dict.fromkeys(["runs/r/run.json", "runs/r/metrics.jsonl", "runs/r/report.html"], "{}")
    packages = {f"node_modules/{at}/{name}": "{}" for at in range(50) for name in ("package.json", "README.md")}
    write(tmp_path / "docs", many(30) | run | packages)
    assert checked(tmp_path / "docs", cache_dir).records == 30
    assert checked(tmp_path / "docs/**/*.md", cache_dir, "grain_train_files").records == 30
    write(tmp_path / "docs", {"examples/sample.jsonl": '{"text": "one"}'})
    with pytest.raises(headrace.SettingsError, match="grain_file_type=documents or grain_file_type=jsonl"):
        checked(tmp_path / "docs", cache_dir)


def test_sound_files_that_came_with_junk_are_free_once_it_is_deleted(model, tmp_path):
    write(tmp_path / "data", many(30))
    model.night()
    junk = {f"z/{at}.md": text for at, text in enumerate(error_pages(100))}
    write(tmp_path / "data", junk | {"z/sound.md": pages.prose("sound", 2)})
    assert model.night()["quarantined"]
    for name in junk:
        (tmp_path / "data" / name).unlink()
    write(tmp_path / "data", many(50))
    night = model.night()
    assert not night["quarantined"] and pages.prose("sound", 2) in trained_on(night)


def test_a_folder_that_is_put_into_quarantine_is_held_whole(model, tmp_path):
    write(tmp_path / "data", many(30))
    model.night()
    write(tmp_path / "data", many(60) | {f"bad/{name}.md": name for name in ("README", "_index", "a")})
    assert len(model.command("quarantine", "--add", tmp_path / "data/bad").ok()["quarantined"]) == 3
    assert model.night()["new_documents"] == 30


def test_a_bucket_gives_the_same_documents_and_each_version_is_fetched_once(tmp_path, cache_dir, emulator):
    write(tmp_path / "docs", files := many(20) | {"a.html": PAGE})
    write(f"{emulator.root}/docs", files)
    assert texts_in(f"{emulator.root}/docs", cache_dir) == texts_in(tmp_path / "docs", cache_dir)
    write(f"{emulator.root}/docs", {"part-0/0.md": "changed"})
    with mock.patch.object(documents, "stored_bytes", wraps=documents.stored_bytes) as read:
        assert "changed" in texts_in(f"{emulator.root}/docs", cache_dir)
    assert [call.args[0].name for call in read.call_args_list] == ["0.md"]


def test_curation_selects_by_folder_and_names_the_file_that_it_removed(tmp_path):
    write(tmp_path / "docs", {"team=a/1.md": "one", "team=a/2.md": "one", "team=b/3.md": "three"})
    settings = {"keep_where": "team=a", "deduplicate": "exact", "max_removed_fraction": 1}
    found = headrace_in_process(
        "curate", dataset_path=tmp_path / "docs", base_output_directory=tmp_path, **settings
    ).ok()
    assert found["documents_out"] == 1
    assert sorted(each[0]["file"].rpartition("/")[2] for each in found["examples"].values()) == ["2.md", "3.md"]


@pytest.mark.parametrize("more", [{}, {"deduplicate": "near", "redact": "email"}])
def test_a_night_reads_and_trains_on_what_has_changed_and_replays_nothing_deleted(model, tmp_path, more):
    write(tmp_path / "data", many(700))
    assert model.night(**more)["new_documents"] == 700 and model.night(**more)["status"] == "skipped"
    changed = {name: f"new {pages.prose(name, 4)}" for name in [*many(700)][:20]}
    write(tmp_path / "data", changed)
    for gone in (tmp_path / "data/part-1").glob("???.md"):
        gone.unlink()
    with mock.patch.object(documents, "stored_bytes", wraps=documents.stored_bytes) as read:
        night = model.night(replay_fraction=0.9, **more)
    assert read.call_count == night["new_documents"] == 20 and night["replayed_documents"] > 100
    assert {*trained_on(night)} <= {each.read_text() for each in (tmp_path / "data").rglob("*.md")}


def test_a_night_puts_only_the_unreadable_file_into_quarantine(model, tmp_path):
    write(tmp_path / "data", many(30))
    model.night(on_bad_data="skip")
    write(tmp_path / "data", many(60) | {"bad.md": b"\xff\xfe"})
    night = model.night(on_bad_data="skip")
    assert (night["new_documents"], night["quarantined"]) == (30, [f"{tmp_path}/data/bad.md"])


def test_a_run_trains_a_tokenizer_and_a_model_on_a_folder_and_resumes_without_its_cache(train, tmp_path):
    write(tmp_path / "docs", many(300) | {"a.html": PAGE})
    settings = {"dataset_path": tmp_path / "docs", "cache_dir": tmp_path / "cache", "holdout_fraction": 0.1}
    settings |= {"tokenizer_path": "", "vocab_size": 400}
    assert train(steps=4, **settings).ok()["eval_loss"] < 7
    storage.remove(f"{tmp_path}/cache")
    assert train(steps=6, **settings).ok()["steps"] == 6
