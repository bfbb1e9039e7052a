import pytest

from headrace import SettingsError
from tpu_jobs.accelerators import parse_slice


def test_slices_by_name():
    found = [parse_slice(name) for name in ("v4-8", "V5E-8", "v5litepod-16", "v5p-128")]
    assert [(each.chips, each.hosts, each.topology) for each in found] == [
        (4, 1, "2x2x1"),
        (8, 1, "2x4"),
        (16, 4, "4x4"),
        (64, 16, "4x4x4"),
    ]
    for name, message in [("", "names no TPU slice"), ("h100", "names no TPU slice"), ("v5p-12", "comes in 8, 16")]:
        with pytest.raises(SettingsError, match=message):
            parse_slice(name)
