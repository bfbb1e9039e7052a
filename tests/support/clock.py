"""Moves the clock of jobs and their watchers, in this process and in those that it starts."""

import os
import pathlib

from tests.support.commands import wait_for


class Clock:
    def __init__(self, path):
        self._path = pathlib.Path(path)
        self._path.touch()
        self.environment = {"HEADRACE_CLOCK_FILE": str(path)}

    def advance(self, seconds):
        os.truncate(self._path, self._path.stat().st_size + seconds)

    def let_pass(self, seconds, *files):
        """For a job that lives on: in leaps too short for any timeout, with each of its files written in between."""
        for _ in range(0, seconds, 10):
            before = [file.read_bytes() for file in files]
            self.advance(10)
            wait_for(lambda before=before: all(file.read_bytes() != old for file, old in zip(files, before)), 60)
