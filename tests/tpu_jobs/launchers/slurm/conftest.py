import pytest

from tests.support.slurm import Slurm


@pytest.fixture(scope="module")
def _slurm():
    slurm = Slurm()
    yield slurm
    slurm.stop()


@pytest.fixture
def slurm(_slurm, monkeypatch):
    for name, value in _slurm.environment.items():
        monkeypatch.setenv(name, value)
    yield _slurm
    _slurm.clear()
