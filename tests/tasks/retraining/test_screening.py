"""On real text, with a tokenizer that has seen only prose."""

import pathlib
import random
import sysconfig

import pytest

import headrace
from headrace.formats.interface import Documents
from tasks.retraining import screening
from tests.support import corpus
from tests.support.nights import error_pages


@pytest.fixture(scope="module")
def profile(tokenizer_path):
    tokenizer = headrace.load_tokenizer(tokenizer_path)
    familiar = frozenset(screening.word_pairs(text.encode() for text in corpus.documents(100, 9)))
    return lambda texts: screening.Profile.of(
        [Documents([[each.encode() for each in texts]], [], [])], tokenizer, familiar
    )


def test_a_shift_from_prose_to_code_is_no_junk_but_error_pages_and_noise_are(profile):
    files = sorted(pathlib.Path(sysconfig.get_path("stdlib")).glob("*.py"))
    code, prose = profile([path.read_text()[3000:] for path in files]), profile(corpus.documents(200))
    assert not screening.plain_junk(code, [prose]) and not screening.plain_junk(prose, [code])
    for junk in (error_pages(), corpus.noise(200)):
        assert screening.plain_junk(profile(junk), [prose]) and not screening.plain_junk(
            profile(junk), [prose, profile(junk)]
        )
    assert not screening.plain_junk(profile(["A short delivery."]), [prose]) and not profile([""])


def test_scrambled_words_stand_out_and_more_of_the_same_does_not(profile):
    usual, rng = [profile(corpus.documents(200, seed)) for seed in (0, 1)], random.Random(0)
    scrambled = [" ".join(rng.sample(words, len(words))) for words in map(str.split, corpus.documents(200, 2))]
    same = [screening.oddity(profile(corpus.documents(200, seed)), usual) for seed in (3, 4)]
    assert screening.stand_out([*same, screening.oddity(profile(scrambled), usual)]) == [False, False, True]
    assert screening.stand_out(same) == [False, False]
    assert screening.stand_out([screening.oddity(profile(scrambled), usual)]) == [True]


def test_a_few_sound_documents_do_not_stand_out_by_chance(profile):
    usual = [profile(corpus.documents(200, seed)) for seed in (0, 1)]
    few = [profile(corpus.documents(count, seed)) for count in (3, 8, 15) for seed in range(10, 30)]
    assert not any(screening.stand_out([screening.oddity(each, usual)])[0] for each in few)
