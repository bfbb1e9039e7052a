import pytest
import yaml

from configs.cloud import CloudOptions
from headrace.errors import SettingsError
from tpu_jobs.launchers.kubernetes.cluster import Cluster, place_of


def test_several_kubeconfigs_mean_what_they_mean_to_kubectl(tmp_path, monkeypatch):
    (tmp_path / "empty").touch()
    for name in ("first", "second"):
        context = {"name": name, "context": {"cluster": name, "namespace": f"of-{name}"}}
        cluster = {"name": name, "cluster": {"server": "http://127.0.0.1:9"}}
        config = {"current-context": name, "contexts": [context], "clusters": [cluster], "users": []}
        (tmp_path / name).write_text(yaml.safe_dump(config))
    monkeypatch.setenv("KUBECONFIG", ":".join(str(tmp_path / name) for name in ("gone", "empty", "first", "second")))
    assert place_of(CloudOptions()) == "first/of-first"
    assert place_of(CloudOptions(kube_context="second", namespace="mine")) == "second/mine"
    with pytest.raises(SettingsError, match="rename-context NAME in-cluster"):
        Cluster("in-cluster/training")
