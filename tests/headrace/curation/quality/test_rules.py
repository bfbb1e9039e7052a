import pathlib
import textwrap

import pytest

import headrace
from headrace import CurationOptions, DataError, HeadraceError, Rule, SettingsError
from headrace.curation.options import QUALITY_FILTERS
from tests.support import corpus, pages

GOOD = [pages.prose(seed) for seed in range(10)]
RUSSIAN = "Вчера мы долго гуляли по старому городу и говорили о книгах, которые прочитали летом."
GERMAN = "Gestern sind wir lange durch die alte Stadt gegangen und haben über Bücher gesprochen."
ENGLISH = "Yesterday we walked through the old town for hours and talked about the books we had read."
JAPANESE = "昨日は古い町を長い間歩いて、夏に読んだ本について話しました。"


def test_every_byte_and_document_is_accounted_for(tmp_path):
    texts = [*pages.spoiled(200), *GOOD, *GOOD]
    report = pages.curated(tmp_path, {"a": texts}, quality_filters=QUALITY_FILTERS, deduplicate="near")
    kept, removed = pages.kept(report), [*report.removals()]
    assert (report.documents_in, report.documents_out) == (len(texts), len(kept))
    assert len(kept) + len(removed) == len(texts)
    assert report.bytes_in == len("".join(texts).encode()) and report.bytes_out == len("".join(kept).encode())
    assert report.edited_documents > 0
    assert report.bytes_in == report.bytes_out + report.edited_bytes + sum(each.bytes for each in report.rules.values())
    for name, rule in report.rules.items():
        own = [each.record for each in removed if each.reason == name]
        assert rule.documents == len(own) and [place.record for place, _ in rule.examples] == own[:3] and rule.why
        assert all(
            texts[place.record].startswith(start.removesuffix(" …"))
            for place, start in rule.examples[:1]
            if "dup" not in name
        )


def test_a_threshold_can_be_changed_or_turned_off(tmp_path):
    def removed(thresholds):
        texts = {"a": [pages.prose(0, 2), pages.prose(1, 8), *GOOD]}
        return pages.curated(
            tmp_path, texts, quality_filters="gopher_quality", arguments={"thresholds": thresholds}
        ).removed

    name = "gopher_quality.too_few_words"
    assert [removed({name: least}).get(name) for least in (50, 100, None)] == [1, 2, None]
    with pytest.raises(SettingsError, match=f"Did you mean {name}"):
        removed({"gopher_quality.to_few_words": 1})
    with pytest.raises(SettingsError, match="Give a number"):
        removed({name: "5"})


def test_a_rule_of_ones_own_is_asked_again_unless_it_has_a_version(tmp_path):
    def removed(drops, version=None):
        arguments = {"rules": [Rule("mine", drops, version)]}
        return pages.reasons(
            pages.curated(tmp_path, {"a": ["a", "bb", "a", "bb"]}, deduplicate="exact", arguments=arguments)
        )

    assert removed(lambda text: text == "a") == {0: "mine", 2: "mine", 3: "exact_duplicate"}
    assert removed(lambda text: text == "bb") == {1: "mine", 2: "exact_duplicate", 3: "mine"}
    assert removed(lambda text: text == "a", 1) == removed(lambda text: 1 / 0, 1)
    with pytest.raises(HeadraceError) as raised:
        removed(int, 2)  # whose own error quotes the text
    assert str(raised.value) == f"The rule mine raised ValueError on record 0 of {tmp_path}/in/a.jsonl."
    with pytest.raises(SettingsError, match="name of its own"):
        pages.curated(tmp_path, {}, arguments={"rules": [Rule("language", bool)]})


def test_rules_for_english_say_how_much_of_another_script_or_of_code_they_took(tmp_path):
    code = [pathlib.Path(module.__file__).read_text()[-4000:] for module in (textwrap, pathlib)]
    code.append("#include <stdio.h>\nint main(void) {\n  puts(name);\n  return 0;\n}\n")
    report = pages.curated(
        tmp_path, {"a": [*GOOD, RUSSIAN * 9, JAPANESE, *code, "Too short."]}, quality_filters=QUALITY_FILTERS
    )
    assert report.documents_out == len(GOOD) and len(report.warnings) == 2
    assert (
        "2 documents in another script" in report.warnings[0]
        and "3 documents of what looks like source" in report.warnings[1]
    )


def test_so_they_do_for_another_language_in_latin_letters(tmp_path):
    report = pages.curated(tmp_path, {"a": [*GOOD, f"{GERMAN} " * 5]}, quality_filters="gopher_quality")
    assert "1 document for a lack of English words" in report.warnings[0]


def test_languages(tmp_path):
    texts = [ENGLISH, GERMAN, RUSSIAN, JAPANESE, ENGLISH.upper(), "1 2 3", "", f"{ENGLISH}\n" + f"{GERMAN}\n" * 30]
    assert pages.kept(pages.curated(tmp_path, {"a": texts}, languages=["EN"])) == [ENGLISH, ENGLISH.upper()]
    assert pages.kept(pages.curated(tmp_path, {}, languages=["ja", "de"])) == [GERMAN, JAPANESE, texts[-1]]
    with pytest.raises(SettingsError, match="'english', which is no code.* en,"):
        pages.curated(tmp_path, {}, languages=["english"])
    assert CurationOptions(languages=["en", False]).languages == ("en", "no")


def test_too_much_removed_is_refused_by_the_rule_that_took_most(tmp_path):
    texts = {"a": ["Too short."] * 80 + GOOD[:1] * 20}
    options = {"quality_filters": "gopher_quality", "deduplicate": "exact"}
    with pytest.raises(
        DataError, match=r"99 of 100.*max_removed_fraction=0.9\. Most went to gopher_quality.too_few_words: 80"
    ):
        pages.curated(tmp_path, texts, **options, max_removed_fraction=0.9)
    assert pages.curated(tmp_path, {}, **options, max_removed_fraction=0.99).documents_out == 1
    with pytest.raises(DataError, match="leaves none of 100"):
        pages.curated(tmp_path, {}, languages="ja")


def test_a_source_of_a_mixture_keeps_its_weight_and_may_not_vanish(tmp_path, cache_dir):
    first, second = (corpus.write_shard(tmp_path / f"{at}.jsonl", GOOD[at : at + 5], "jsonl") for at in (0, 3))
    third = corpus.write_shard(tmp_path / "again.parquet", GOOD[:2], "parquet")

    def curated(other):
        manifest = headrace.discover(headrace.DataOptions(grain_train_files=f"{first},0.7;{other},0.3"))
        return headrace.curate(manifest, CurationOptions(deduplicate="exact"), cache_dir=cache_dir).manifest.train

    assert [(each.weight, each.shards[0].records) for each in curated(second).sources] == [(0.7, 5), (0.3, 3)]
    with pytest.raises(
        DataError, match="none of 2 documents of the source with .*again.parquet. Most went to exact_duplicate"
    ):
        curated(third)
    with pytest.raises(DataError, match="20 of 21 documents of the source with .*thin.jsonl"):
        curated(corpus.write_shard(tmp_path / "thin.jsonl", GOOD[:5] * 4 + GOOD[-1:], "jsonl"))
