import pytest

import headrace
from tpu_jobs.model.mesh import create_mesh


def test_a_mesh_must_cover_the_devices(devices):
    assert dict(create_mesh((2, -1, 1), devices).shape) == {"data": 2, "fsdp": 2, "tensor": 1}
    with pytest.raises(headrace.SettingsError, match="ici_tensor_parallelism=3"):
        create_mesh((1, -1, 3), devices)
