import random

import pytest

import headrace
from headrace import SettingsError
from tests.support import corpus, pages

EVAL = [pages.prose(f"eval {seed}") for seed in range(10)]
CLEAN = [pages.prose(seed) for seed in range(30)]
LICENCE = pages.prose("licence", 14)


def removed(folder, texts, sets=None, **options):
    return pages.reasons(
        pages.curated(folder, {"a": texts}, sets=sets or {"eval": EVAL}, decontaminate=True, **options)
    )


def quote(text, count):
    return " ".join(text.split()[30 : 30 + count])


def test_thirteen_words_are_evidence_whatever_their_spacing_case_or_wrapper_and_twelve_are_not(tmp_path):
    leaks = [
        f"{CLEAN[0]} xx {quote(EVAL[0], 13)} xx {CLEAN[1]}",
        EVAL[1].upper().replace(" ", " \n\t\u00a0"),
        f'<html><p class="answer">{EVAL[2]}</p></html>',
        quote(EVAL[3], 13).replace(" ", ", ").replace("a", "á\u200d"),
        pages.prose("book", 20_000) + EVAL[4] + pages.prose("more", 9000),
    ]
    texts = [*leaks, f"xx {quote(EVAL[5], 12)} xx", *CLEAN]
    assert removed(tmp_path, texts) == dict.fromkeys(range(len(leaks)), "contaminated:eval")


def test_every_set_counts_and_is_named_also_when_it_takes_several_parts(tmp_path, monkeypatch):
    sets, texts = {"eval": EVAL[:5], "quiz": EVAL[5:]}, [EVAL[0], CLEAN[0], EVAL[9], EVAL[3] + EVAL[8]]
    expected = {0: "contaminated:eval", 2: "contaminated:quiz", 3: "contaminated:eval"}
    monkeypatch.setattr("headrace.curation.eval_index.PART_GRAMS", 600)
    assert removed(tmp_path, texts, sets) == expected


def test_numbers_count_as_what_they_are(tmp_path):
    rows = [" ".join(str(at * step) for at in range(40)) for step in (3, 7)]
    assert removed(tmp_path, rows, {"eval": rows[1:]}) == {1: "contaminated:eval"}


@pytest.mark.parametrize(
    "with_licence",
    [
        [f"{LICENCE} The {EVAL[0]}"],
        [f"{LICENCE} The {pages.prose('short', 3)}"],
        [f"{LICENCE} The {text}" for text in EVAL],
    ],
    ids=["one document", "most of one", "all"],
)
def test_boilerplate_is_no_evidence_and_hides_no_leak(tmp_path, with_licence):
    texts = [f"{LICENCE} {'The' if at < 3 else 'A'} xx {text}" for at, text in enumerate(CLEAN)]
    assert removed(tmp_path, [with_licence[0], *texts], {"eval": with_licence}) == {0: "contaminated:eval"}


def test_a_footer_that_is_a_whole_evaluation_document_is_boilerplate_too(tmp_path):
    footer = pages.prose("footer", 2)
    assert removed(tmp_path, [footer, *(f"{text}\n{footer}" for text in CLEAN)], {"eval": [footer]}) == {
        0: "contaminated:eval"
    }


def test_a_leak_does_not_become_boilerplate_by_being_copied(tmp_path):
    rng = random.Random(0)
    wrapped = [f"{pages.prose(at, 2)} {pages.with_changed_words(EVAL[0], 1, rng)}" for at in range(40)]
    leaks = [*wrapped, *[f"{CLEAN[0]} {quote(EVAL[1], 20)}"] * 40]
    assert removed(tmp_path, [*leaks, *CLEAN], deduplicate="near") == dict.fromkeys(range(80), "contaminated:eval")


def test_near_copies_of_a_page_that_quotes_a_set_have_one_vote_and_what_is_excused_is_said(tmp_path):
    page = pages.prose("page", 200)
    mirrors = [f"Viewed {at} times. {page} {EVAL[0]}" for at in range(30)]
    others = [f"{pages.prose(at, 100)} {EVAL[1]}" for at in range(11)]
    report = pages.curated(tmp_path, {"a": mirrors + others}, sets={"eval": EVAL}, decontaminate=True)
    assert pages.kept(report) == others and "1 evaluation document stays in training" in report.warnings[0]


def test_a_copy_is_found_even_when_c4_has_edited_every_run_of_it(tmp_path):
    cited = EVAL[0].replace(".", ".[1]")
    assert removed(tmp_path, [cited, *CLEAN], {"eval": [cited]}, quality_filters="c4") == {0: "contaminated:eval"}


def test_a_short_evaluation_document_is_found_only_whole_and_that_is_said(tmp_path):
    texts = ["WHAT is  two plus two", "Well, what is two plus two?", ""]
    report = pages.curated(tmp_path, {"a": texts}, sets={"eval": ["What is two plus two?", ""]}, decontaminate=True)
    assert pages.kept(report) == texts[1:] and "That is so for 1 evaluation document" in report.warnings[0]


def test_other_sets_need_no_second_reading_of_the_source_and_no_sets_are_refused(tmp_path):
    assert removed(tmp_path, [EVAL[0], EVAL[9], *CLEAN], {"eval": EVAL[:5]}) == {0: "contaminated:eval"}
    report = pages.curated(tmp_path, {}, sets={"eval": EVAL[5:]}, decontaminate=True)
    assert pages.reasons(report) == {1: "contaminated:eval"} and not report.shards_read
    with pytest.raises(SettingsError, match="decontaminate needs evaluation data"):
        pages.curated(tmp_path, {}, decontaminate=True)


def test_near_copies_of_held_out_documents_leave_the_training_side(tmp_path, cache_dir):
    path = corpus.write_shard(tmp_path / "a.tfrecord", texts := [*CLEAN, *(text.upper() for text in CLEAN)])
    manifest = headrace.discover(headrace.DataOptions(grain_train_files=path, holdout_fraction=0.2))
    for given in (manifest, headrace.validate(manifest, cache_dir=cache_dir).require_ok()):
        report = headrace.curate(given, headrace.CurationOptions(decontaminate=True), cache_dir=cache_dir)
        held_out = corpus.texts_of(report.manifest.eval, cache_dir)
        leaks = [text for text in texts if text not in held_out and text.upper() in map(str.upper, held_out)]
        assert leaks and [texts[record] for record in pages.reasons(report)] == leaks
        assert sorted(pages.kept(report) + leaks + held_out) == sorted(texts)
