import random

import pytest

from tests.fuzzing.targets import SEEDS, TARGETS

FOUND_BY_FUZZING = []


@pytest.mark.parametrize("name", TARGETS)
def test_seeds_and_a_few_mutations_of_them(name):
    rng = random.Random(0)
    for seed in SEEDS[name]:
        for _ in range(100):
            TARGETS[name](seed)
            at = rng.randrange(len(seed))
            seed = seed[:at] + rng.randbytes(rng.randrange(3)) + seed[at + 1 :] or b"a"
