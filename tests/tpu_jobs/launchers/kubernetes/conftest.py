import pytest

from tests.support.cloud.cluster import TpuCluster
from tests.support.cloud.control_plane import ControlPlane


@pytest.fixture(scope="module")
def control_plane(tmp_path_factory):
    plane = ControlPlane(tmp_path_factory.mktemp("kubernetes"))
    yield plane
    plane.stop()


@pytest.fixture
def cluster(control_plane, tmp_path, cloud, monkeypatch):
    cluster = TpuCluster(control_plane, tmp_path, cloud)
    monkeypatch.setenv("KUBECONFIG", str(cluster.kubeconfig))
    yield cluster
    cluster.stop()
