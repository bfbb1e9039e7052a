import pathlib

import pytest

from configs.loader import load_config
from configs.run_config import GROUPS, setting_names
from headrace.schema import Role, added_fields

MAIN_ROLES = Role.TRAINED_MODEL | Role.OUTPUTS | Role.EXECUTION
FIRST_RELEASE = (pathlib.Path(__file__).parents[1] / "releases/surface-1.txt").read_text()


@pytest.mark.parametrize("group", GROUPS)
def test_every_setting_has_a_role_and_a_later_one_says_what_held_before(group):
    options = GROUPS[group]
    assert set(options.model_fields) <= set(setting_names(MAIN_ROLES))
    later = {key for key in options.model_fields if f"setting {group}.{key} " not in FIRST_RELEASE}
    assert later == set(added_fields(options))


@pytest.mark.parametrize(
    ("setting", "changes_model", "is_fixed"),
    [
        ("data_shuffle_seed=1", True, True),
        ("base_mlp_dim=8", True, True),
        ("learning_rate=1", True, False),
        ("on_bad_data=skip", True, False),
        ("checkpoint_period=7", False, False),
        ("grain_worker_count=3", False, False),
        ("zones=us-east5-a", False, False),
    ],
)
def test_a_role_decides_what_retraining_and_resuming_make_of_a_change(setting, changes_model, is_fixed):
    before, after = load_config(["tiny"]), load_config(["tiny", setting])
    assert (before.settings_with(Role.TRAINED_MODEL) != after.settings_with(Role.TRAINED_MODEL)) == changes_model
    assert (setting.partition("=")[0] in setting_names(Role.FIXED)) == is_fixed
