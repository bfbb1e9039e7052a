import pathlib
import tarfile

import pytest

from headrace import storage
from tests.releases.story import ROOT


@pytest.fixture(params=sorted(pathlib.Path(__file__).parent.glob("*.tar.gz")), ids=lambda path: path.name)
def release(request, tmp_path):
    with tarfile.open(request.param) as archive:
        archive.extractall(tmp_path, filter="data")
    return tmp_path


@pytest.fixture
def release_in_bucket(release, emulator):
    storage.remove(ROOT)
    emulator.upload(release, ROOT)
