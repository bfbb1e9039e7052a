import pathlib
import tarfile

import pytest

from tests.releases.story import NIGHT, ROOT, SETTINGS

HERE = pathlib.Path(__file__).parent


def pytest_generate_tests(metafunc):
    """A test opens every release's archive, unless its module names the first or last one that it is about."""
    if "release" in metafunc.fixturenames:
        numbers = sorted(int(path.name.removeprefix("format-").partition(".")[0]) for path in HERE.glob("*.tar.gz"))
        first, last = (
            getattr(metafunc.module, "FIRST_ARCHIVE", 1),
            getattr(metafunc.module, "LAST_ARCHIVE", numbers[-1]),
        )
        metafunc.parametrize("release", [each for each in numbers if first <= each <= last], indirect=True)


@pytest.fixture
def release(request, tmp_path):
    with tarfile.open(HERE / f"format-{request.param}.tar.gz") as archive:
        archive.extractall(tmp_path, filter="data")
    return tmp_path


@pytest.fixture
def release_in_bucket(release, emulator):
    emulator.remove(ROOT)
    emulator.upload(release, ROOT)


@pytest.fixture
def archive(request):
    """The release's number."""
    return request.node.callspec.params["release"]


@pytest.fixture
def night(archive):
    """The settings with which the release's story retrained."""
    return SETTINGS if archive == 1 else NIGHT
