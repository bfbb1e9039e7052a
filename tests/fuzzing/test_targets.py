import random

import pytest

from tests.fuzzing.targets import SEEDS, TARGETS

FOUND_BY_FUZZING = {
    "a broken feature that nobody asked for": (
        "example_parser",
        b"\n\x18\n\n\n\x01t\x12\x05\x1a\x03\n\x01\x01\n\n\n\x01u\x12\x05\x01\x00\n\x01x",
    ),
}


@pytest.mark.parametrize("case", FOUND_BY_FUZZING)
def test_what_fuzzing_found(case):
    target, data = FOUND_BY_FUZZING[case]
    TARGETS[target](data)


@pytest.mark.parametrize("name", TARGETS)
def test_seeds_and_a_few_mutations_of_them(name):
    rng = random.Random(0)
    for seed in SEEDS[name]:
        for _ in range(100):
            TARGETS[name](seed)
            at = rng.randrange(len(seed))
            seed = seed[:at] + rng.randbytes(rng.randrange(3)) + seed[at + 1 :] or b"a"
