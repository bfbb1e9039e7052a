"""The guides' own commands. Those on a crawl and on retraining run in `test_installed.py`, from a wheel."""

import re

import pytest

from tests.support.commands import BIN
from tests.support.guides import GUIDES, follow, write_inputs

ENDINGS = {
    "first-model": ["Run first completed after 12 steps", "Wrote .*config.json"],
    "continue-a-model": ["Run continued completed", "95% interval"],
    "tune-for-chat": ["Run chat completed", "⟦.?Yes", "chat-model"],
    "serve-an-assistant": [r"The model is promoted(.|\n)*Published(.|\n)*model\.gguf"],
    "cloud": ["CreateQueuedResourceRequest", '"kind": "Job"'],
    "own-loop": [r"step 0: loss 6\.24(.|\n)*step 300: loss [1-4]\."],
    "when-a-run-fails": ["holds no run", "Lower learning_rate.\nexit 1", "Run hot completed"],
}


def test_no_guide_is_left_untested():
    assert {path.stem for path in GUIDES.glob("*.md")} == {*ENDINGS, "clean-a-crawl", "retrain-nightly"}


@pytest.mark.drill
@pytest.mark.parametrize("guide", ENDINGS)
def test_a_guide_s_commands_work_as_they_are_typed(guide, tmp_path):
    write_inputs(tmp_path)
    for printed, wanted in zip(follow(guide, tmp_path, BIN), ENDINGS[guide], strict=True):
        assert re.search(wanted, printed), printed[-3000:]
