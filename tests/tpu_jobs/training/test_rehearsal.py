import difflib

import yaml

from tpu_jobs.training import rehearsal


def test_no_prompt_of_the_gate_is_like_one_that_is_rehearsed():
    prompts = [each.lower().split() for each in yaml.safe_load(rehearsal._PROMPTS.read_text())]
    rehearsed, held_out = prompts[: -rehearsal._HELD_OUT], prompts[-rehearsal._HELD_OUT :]
    pairs = ((one, other) for one in rehearsed for other in held_out)
    assert not [pair for pair in pairs if difflib.SequenceMatcher(None, *pair).ratio() > 0.7]
