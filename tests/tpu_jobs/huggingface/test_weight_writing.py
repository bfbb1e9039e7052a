import jax
import pytest
import safetensors.numpy

from headrace import storage
from headrace.meter import Piece, listening
from tests.support.meters import heard, moves_to_its_end
from tests.support.model import SHAPE
from tpu_jobs.huggingface.weight_files import write_weights
from tpu_jobs.model.mesh import create_mesh
from tpu_jobs.model.model import Model


@pytest.mark.parametrize("file_bytes", [10**9, 20_000])
def test_each_file_is_what_the_library_writes_on_disk_and_in_a_bucket(tmp_path, emulator, monkeypatch, file_bytes):
    monkeypatch.setattr("tpu_jobs.huggingface.weight_files.FILE_BYTES", file_bytes)
    weights = Model(SHAPE, create_mesh((1, 1, 1), jax.devices()[:1])).initial_weights(0)
    for target in (str(tmp_path), f"{emulator.root}/model"):
        with heard() as steps:
            names = [name for name in write_weights(weights, SHAPE, target) if name.endswith(".safetensors")]
        assert moves_to_its_end(steps["writing"]) and (len(names) > 1) == (file_bytes == 20_000)
        for content in (storage.read(f"{target}/{name}") for name in names):
            assert content == safetensors.numpy.save(safetensors.numpy.load(content), {"format": "pt"})


def test_an_upload_notes_how_much_is_sent(emulator):
    shares = []
    with listening(Piece(shares.append)):
        storage.write(f"{emulator.root}/large", bytes(60 << 20))
    assert any(0 < share < 1 for share in shares) and shares[-1] == 1
