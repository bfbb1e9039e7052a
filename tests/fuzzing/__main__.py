"""`python -m tests.fuzzing TARGET [libFuzzer options]`, with atheris installed."""

import pathlib
import sys
import tempfile

import atheris

# numba cannot compile what atheris has instrumented.
COMPILED = ["headrace.formats.compiled_records", "headrace.formats.intrinsics"]

with atheris.instrument_imports(include=["headrace"], exclude=COMPILED):
    from tests.fuzzing.targets import SEEDS, TARGETS

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as corpus:
        for at, seed in enumerate(SEEDS[sys.argv[1]]):
            pathlib.Path(corpus, str(at)).write_bytes(seed)
        atheris.Setup([sys.argv[0], corpus, *sys.argv[2:]], TARGETS[sys.argv[1]])
        atheris.Fuzz()
