import numpy as np
import pytest
import safetensors.numpy

from headrace import storage
from headrace.meter import Piece, listening
from tests.support.families import random_tensor
from tests.support.model import SHAPE
from tpu_jobs.huggingface.weight_files import write_model
from tpu_jobs.model.weight_specs import huggingface_sizes, weight_specs


@pytest.mark.parametrize(("file_bytes", "dtype"), [(10**9, "float32"), (20_000, "float16"), (10**9, "bfloat16")])
def test_each_file_is_what_the_library_writes(tmp_path, monkeypatch, file_bytes, dtype):
    monkeypatch.setattr("tpu_jobs.huggingface.weight_files.FILE_BYTES", file_bytes)
    sizes = huggingface_sizes(weight_specs(SHAPE))
    write_model(str(tmp_path), sizes, lambda name: np.asfortranarray(random_tensor(name, sizes[name])), dtype)
    files = [*tmp_path.glob("*.safetensors")]
    assert (len(files) > 1) == (file_bytes == 20_000)
    for file in files:
        with safetensors.safe_open(file, "np") as opened:
            expected = {name: random_tensor(name, sizes.pop(name)).astype(dtype) for name in opened.keys()}  # noqa: SIM118
        assert file.read_bytes() == safetensors.numpy.save(expected, {"format": "pt"})
    assert not sizes


def test_an_upload_notes_how_much_is_sent(emulator):
    shares = []
    with listening(Piece(shares.append)):
        storage.write(f"{emulator.root}/large", bytes(60 << 20))
    assert any(0 < share < 1 for share in shares) and shares[-1] == 1
