"""Trains SentencePiece in a process of its own. Only its log says how far it is, and only so can it be stopped."""

import collections
import json
import math
import os
import re
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Mapping
from typing import Any

from headrace.errors import HeadraceError
from headrace.meter import Meter
from headrace.storage import named_if_full
from headrace.tokenizers import trainer_program

# Until the first round or merge, on two cores.
_USUAL_CHARS_A_SECOND = {"unigram": 2e6, "bpe": 6e6}
_SECONDS_OF_A_ROUND_A_CHAR = 1.5e-7
# SentencePiece's own: it estimates twice and drops a quarter of the pieces, until a tenth too many are left.
_ROUNDS_A_SIZE, _SHARE_KEPT, _SPARE = 2, 0.75, 1.1
_FIXED_PIECES = 256 + 3  # the bytes, UNK, BOS and EOS


class TrainerRefusedError(Exception): ...


class _LogReader:
    """If a later SentencePiece words its log otherwise, only the progress is lost."""

    def __init__(self, settings: Mapping[str, Any], chars: int) -> None:
        self._size, self._chars, self._rounds, self._alphabet = settings["vocab_size"], chars, 0, 0
        self.meter = Meter("finding pieces", chars, "characters", _USUAL_CHARS_A_SECOND[settings["model_type"]])
        self._is_merging = False

    def _rounds_after(self, pieces: int) -> int:
        """Once it has so many pieces and is done with that size. The last cut counts as one."""
        cuts = math.ceil(math.log(_SPARE * self._size / max(pieces, 1), _SHARE_KEPT))
        return _ROUNDS_A_SIZE * max(cuts - 1, 0) + 1

    def read(self, line: str) -> None:
        if found := re.search(r"\] Alphabet size=(\d+)", line):
            self._alphabet = int(found[1])
        elif found := re.search(r"\] Initialized (\d+) seed", line):
            # The first rounds drop over half of the pieces by themselves.
            rounds = _ROUNDS_A_SIZE + self._rounds_after(int(found[1]) // 2)
            self.meter = Meter("pruning pieces", rounds, "rounds", 1 / (self._chars * _SECONDS_OF_A_ROUND_A_CHAR))
        elif found := re.search(r"\] EM sub_iter=(\d+) size=(\d+)", line):
            self._rounds += 1
            left = _ROUNDS_A_SIZE - 1 - int(found[1]) + self._rounds_after(int(found[2]))
            self.meter.reach(self._rounds, self._rounds + left)
        elif found := re.search(r"\] Merged: freq=\d+ merges=(\d+)", line):
            if not self._is_merging:
                self.meter = Meter("merging pieces", self._size - _FIXED_PIECES - self._alphabet, "merges")
                self._is_merging = True
            else:
                self.meter.reach(int(found[1]))


def train_apart(sentences: Iterable[str], chars: int, settings: Mapping[str, Any]) -> bytes:
    """The model's file. `chars` is the length of all the sentences."""
    # -P, since beside the program is a sentencepiece.py of ours.
    command = [sys.executable, "-P", trainer_program.__file__, json.dumps(settings)]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
    reader, last_lines = _LogReader(settings, chars), collections.deque[str](maxlen=5)
    with named_if_full(tempfile.gettempdir()), tempfile.TemporaryFile() as given, tempfile.TemporaryFile() as output:
        given.writelines(f"{json.dumps(each, ensure_ascii=False)}\n".encode() for each in sentences)
        given.seek(0)
        with subprocess.Popen(command, stdin=given, stdout=output, stderr=subprocess.PIPE, env=environment) as process:
            try:
                for line in process.stderr or ():
                    last_lines.append(line.decode(errors="replace"))
                    reader.read(last_lines[-1])
                code = process.wait()
            finally:
                process.kill()
        output.seek(0)
        if code == trainer_program.REFUSED:
            raise TrainerRefusedError(output.read().decode())
        if code == -signal.SIGKILL:
            raise HeadraceError("SentencePiece was killed, probably for lack of memory. Lower max_corpus_chars.")
        if code:
            raise HeadraceError(f"SentencePiece ended with code {code}:\n{''.join(last_lines)}".rstrip())
        reader.meter.finish()
        return output.read()
