"""`python -m tests.fuzzing TARGET [libFuzzer options]`, with atheris installed."""

import pathlib
import sys
import tempfile

import atheris

with atheris.instrument_imports(include=["headrace"]):
    from tests.fuzzing.targets import SEEDS, TARGETS

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as corpus:
        for at, seed in enumerate(SEEDS[sys.argv[1]]):
            pathlib.Path(corpus, str(at)).write_bytes(seed)
        atheris.Setup([sys.argv[0], corpus, *sys.argv[2:]], TARGETS[sys.argv[1]])
        atheris.Fuzz()
