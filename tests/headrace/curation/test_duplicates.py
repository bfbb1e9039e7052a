import random
import re
import shutil

import pytest

import headrace
from headrace.curation import near_copies
from tests.support import corpus, pages


def jaccard(first, second):
    words = (re.findall(r"\w+", text.lower()) for text in (first, second))
    one, other = ({tuple(each[at : at + 5]) for at in range(len(each) - 4)} for each in words)
    return len(one & other) / len(one | other)


def near(folder, shards, **options):
    return pages.curated(folder, shards, deduplicate="near", **options)


def places(report):
    return [
        (each.file[-7], each.record, each.reason, each.duplicate_of.file[-7], each.duplicate_of.record)
        for each in report.removals()
    ]


def test_the_earliest_stays_over_all_shards_and_a_copy_names_a_document_that_is_kept(tmp_path):
    text, other = pages.prose(0), pages.prose(1)
    shards = {"a": [other, text, text], "b": [text.upper(), "1 + 1", text.upper(), other, "2 + 2", "1 + 1"]}
    assert places(pages.curated(tmp_path, shards, deduplicate="exact")) == [
        ("a", 2, "exact_duplicate", "a", 1),
        ("b", 2, "exact_duplicate", "b", 0),
        ("b", 3, "exact_duplicate", "a", 0),
        ("b", 5, "exact_duplicate", "b", 1),
    ]
    assert places(near(tmp_path, {})) == [
        ("a", 2, "exact_duplicate", "a", 1),
        ("b", 0, "near_duplicate", "a", 1),
        ("b", 2, "near_duplicate", "a", 1),
        ("b", 3, "exact_duplicate", "a", 0),
        ("b", 5, "exact_duplicate", "b", 1),
    ]


def test_case_accents_punctuation_numbers_and_spacing_make_no_difference(tmp_path):
    text = "On 3 May 2021 the cafe in Strasse 12 sold 1,5 tons of fine coffee"
    variants = ["ON 14 MAY 1999, THE CAFÉ IN STRAẞE 7 SOLD 20.25 TONS OF ﬁne COFFEE!", text.replace(" ", "\u00a0\n")]
    variants.append(text.replace("cafe", "ca\u00adfe\u0301"))
    assert pages.kept(near(tmp_path, {"a": [text, *variants]})) == [text]


def test_planted_near_copies_go(tmp_path):
    rng, texts = random.Random(0), [pages.prose(seed, 30) for seed in range(400)]
    ways = [
        lambda text: pages.with_changed_words(text, 3, rng),
        lambda text: f"Posted by the editor on Monday\n{text}\nShare this page with all of your friends today",
        lambda text: text.rpartition("\n")[0],
        lambda text: text.lower().replace(".", " -"),
    ]
    report = near(tmp_path, {"a": texts, "b": [ways[at % 4](text) for at, text in enumerate(texts)]})
    removed = places(report)
    assert len(removed) >= 0.98 * len(texts) and all(
        each == ("b", each[1], "near_duplicate", "a", each[1]) for each in removed
    )


def test_text_without_spaces_has_near_copies_too(tmp_path):
    text = "".join(corpus.noise(30))
    assert pages.reasons(
        near(tmp_path, {"a": [text, "".join(corpus.noise(30, 1)), f"{text[:300]}的{text[301:]}"]})
    ) == {2: "near_duplicate"}


@pytest.mark.parametrize(("shared", "own"), [(10, 10), (20, 4), (500, 5)], ids=["half", "licence", "long licence"])
def test_documents_that_share_only_a_half_or_a_licence_all_stay(tmp_path, shared, own):
    texts = [f"{pages.prose('shared', shared)}\n{pages.prose(seed, own)}" for seed in range(300)]
    assert not near(tmp_path, {"a": texts}).removed


def test_the_bare_licence_does_not_take_the_documents_that_carry_it(tmp_path):
    licence = pages.prose("licence", 500)
    texts = [licence, f"{licence} Signed today.", *(f"{pages.prose(seed)}\n{licence}" for seed in range(15))]
    assert pages.reasons(near(tmp_path, {"a": texts})) == {1: "near_duplicate"}


def test_a_chain_of_small_edits_keeps_its_far_ends(tmp_path):
    rng, chain = random.Random(0), [pages.prose(0, 30)]
    for _ in range(100):
        chain.append(pages.with_changed_words(chain[-1], 2, rng))
    report = near(tmp_path, {"a": chain})
    kept, removed = pages.kept(report), [*report.removals()]
    assert kept[0] == chain[0] and jaccard(kept[-1], chain[-1]) >= 0.8 and jaccard(kept[0], kept[-1]) < 0.1
    assert len(removed) > 60
    for each in removed:
        original = chain[each.duplicate_of.record]
        assert (
            original in kept and each.duplicate_of.record < each.record and jaccard(original, chain[each.record]) >= 0.8
        )


def test_very_long_documents_are_compared_by_a_sample(tmp_path):
    first, second = pages.prose(0, 40_000), pages.prose(1, 40_000)
    texts = [first + second, f"A preface. {first}{second}", first + pages.prose(2, 40_000)]
    assert pages.reasons(near(tmp_path, {"a": texts})) == {1: "near_duplicate"}


def families(count, seed):
    rng = random.Random(seed)
    return [pages.with_changed_words(pages.prose(rng.randrange(12)), rng.randrange(8), rng) for _ in range(count)]


def test_a_new_shard_costs_one_shard_and_gives_what_a_fresh_start_gives(tmp_path, monkeypatch):
    shards = {name: families(60, name) for name in "abcd"}
    first = near(tmp_path, {name: shards[name] for name in "abc"})
    judged, original_of = [], near_copies.Verifier.original_of

    def spy(self, candidate, is_known_kept):
        judged.extend([] if is_known_kept else [candidate.id >> 40])
        return original_of(self, candidate, is_known_kept)

    monkeypatch.setattr(near_copies.Verifier, "original_of", spy)
    second = near(tmp_path, {"d": shards["d"]})
    assert second.shards_read == 1 and {*judged} == {3}
    assert second.manifest.train.shards[:3] == first.manifest.train.shards
    assert places(second)[: len(places(first))] == places(first)
    shutil.rmtree(tmp_path / ".cache")
    fresh = near(tmp_path, {})
    assert places(fresh) == places(second) and fresh.manifest.content_fingerprint == second.manifest.content_fingerprint


def test_the_result_depends_neither_on_the_shards_nor_on_the_workers(tmp_path, monkeypatch):
    texts = families(240, 0)
    whole = pages.kept(near(tmp_path / "one", {"a": texts}, arguments={"workers": 1}))
    monkeypatch.setattr("headrace.curation.curate._BYTES_A_SECOND", 1)
    parts = {name: texts[60 * at : 60 * at + 60] for at, name in enumerate("abcd")}
    assert 12 < len(whole) < 150 and pages.kept(near(tmp_path / "four", parts, arguments={"workers": 2})) == whole


@pytest.mark.parametrize(
    ("records", "options"),
    [
        (
            [{"ids": [1, 2]}, {"ids": [1, 3]}, {"ids": [1, 2]}],
            {"train_data_columns": ["ids"], "tokenize_train_data": False},
        ),
        (
            [{"chosen": "a", "rejected": "bc"}, {"chosen": "ab", "rejected": "c"}, {"chosen": "a", "rejected": "bc"}],
            {"train_data_columns": ["chosen", "rejected"], "use_dpo": True},
        ),
    ],
)
def test_token_ids_and_pairs_have_exact_copies_only(tmp_path, cache_dir, records, options):
    path = corpus.write_shard(tmp_path / "a.parquet", records, "parquet")
    manifest = headrace.discover(headrace.DataOptions(grain_train_files=path, **options))
    report = headrace.curate(manifest, headrace.CurationOptions(deduplicate="exact"), cache_dir=cache_dir)
    assert (
        pages.reasons(report) == {2: "exact_duplicate"}
        and headrace.validate(report.manifest, cache_dir=cache_dir).records == 2
    )
    with pytest.raises(headrace.SettingsError, match="deduplicate=near needs one column of text"):
        headrace.curate(manifest, headrace.CurationOptions(deduplicate="near"), cache_dir=cache_dir)


HINDI = "राम ने कल बाजार में अपने दोस्त से कहा कि यह {} बहुत अच्छा है"
THAI = "วันนี้ตอนเช้าฉันเดินไปตลาดกับแม่แล้วเห็น{}อยู่ข้างถนนใกล้กับโรงเรียนของน้องชายคนเล็กของเพื่อนบ้าน"
CODE = "def settle(account, amount, limit):\n    total = account.balance {}\n    return record(account, total, limit)\n"
DIFFERENT = [
    *(HINDI.format(word) for word in ("फल", "फूल", "फेल")),
    *(THAI.format(word) for word in ("ปู", "ปี", "ป่า", "ป้า", "เปา", "แปา")),
    *(CODE.format(f"{sign} amount") for sign in ("+", "-", "*", "/", "**", "<", "<=", "==", "!=", "+-", "&", "|")),
    *(f"for each item in the basket: count{sign}" for sign in ("++", "--")),
    *(f"if ({test}) {{ send(user, message, options); }}" for test in ("ready", "!ready", "ready++")),
    *(f"Hôm qua tôi đã nhìn thấy {word} ở ngoài chợ" for word in ("má", "mà", "mạ")),
    *(f"きのうの夜に公園で{word}を見つけました" for word in ("かき", "かぎ")),
    *(f"What is {one} + {other}? The answer is {one + other}." for one, other in ((12, 7), (3, 5))),
]


def test_a_vowel_sign_an_operator_or_a_sum_makes_a_short_document_another_one(tmp_path):
    assert pages.kept(near(tmp_path, {"a": DIFFERENT})) == DIFFERENT


def test_such_documents_still_have_near_copies(tmp_path):
    rng, prose = random.Random(0), pages.prose(0)
    hindi = " ".join(rng.choices(HINDI.format("फल").split(), k=400))
    thai = "".join(rng.choices(re.findall("....", THAI.format("")), k=300))
    pairs = [
        (HINDI.format("क़लम"), HINDI.format("\u0958लम") + "।"),
        (THAI.format("ปู"), THAI.format(" ปู ")),
        (CODE.format("* amount"), CODE.format("*amount").replace(" *", "*").replace("    ", "\t")),
        ("Hôm qua tôi đã nhìn thấy má ở ngoài chợ", "Hom qua toi đa nhin thay ma o ngoai cho"),
        (f"{hindi} फल {hindi[::-1]}", f"{hindi} फूल {hindi[::-1]}"),
        (pages.prose(1, 5), f"{pages.prose(1, 5)}\n© Mill | Share"),
        (f"{pages.prose(2, 5)} R&D is 5%", re.sub(r"[^\w\s]", " ", f"{pages.prose(2, 5)} R&D is 5%")),
        (thai, f"{thai[:500]}า{thai[500:]}"),
        (f"Well known: read this\n{prose}", f"Well-known: **read** *this*!\n> {prose}".replace("\n", "\n* ")),
    ]
    originals, copies = zip(*pairs)
    assert pages.kept(near(tmp_path, {"a": originals, "b": copies})) == [*originals]


def test_a_run_that_began_under_earlier_rules_keeps_its_documents(tmp_path, cache_dir):
    texts = [CODE.format("+ amount"), CODE.format("- amount")]
    assert pages.kept(near(tmp_path, {"a": texts})) == texts
    manifest = headrace.discover(headrace.DataOptions(grain_train_files=tmp_path / "in/*")).with_rules(2)
    report = headrace.curate(manifest, headrace.CurationOptions(deduplicate="near"), cache_dir=cache_dir)
    assert pages.kept(report) == texts[:1]
