"""A program that was written against a release keeps working. The lists are never made again."""

import pathlib

import headrace
from tests.releases.surface import public_things, surface

# docs/upgrading.md gives the step for each.
WITHDRAWN = {
    "Tokenizer.by_rules needs ['rules']",
    "Tokenizer.by_rules(rules",
    "PipelineBuilder.with_shuffling takes order_version=1",
    "TfdsPipelineBuilder.with_shuffling takes order_version=1",
}


def test_every_released_command_flag_setting_json_key_and_python_name_is_still_there(tmp_path):
    lists = sorted(pathlib.Path(__file__).parent.glob("surface-*.txt"))
    released = {line for path in lists for line in path.read_text().splitlines()}
    assert released and released - surface(tmp_path) == WITHDRAWN


def test_every_type_that_a_public_function_returns_is_exported():
    assert sorted(public_things()) == sorted(headrace.__all__)
    assert all(getattr(headrace, name) is thing for name, thing in public_things().items())
