"""Runs a job in a Kubernetes cluster. Waiting, losing and releasing a slice go as they do with Google's own APIs."""

import functools

from tpu_jobs.launchers.checks import Check, checked
from tpu_jobs.launchers.cloud.launcher import CloudLauncher
from tpu_jobs.launchers.cloud.slices import Provisioner
from tpu_jobs.launchers.interface import DryRun
from tpu_jobs.launchers.kubernetes.cluster import Cluster, place_of
from tpu_jobs.launchers.kubernetes.doctor import diagnose
from tpu_jobs.launchers.kubernetes.jobs import KubernetesJobs
from tpu_jobs.launchers.kubernetes.manifests import pod_script


class KubernetesLauncher(CloudLauncher):
    needed_settings = ("accelerator_type",)
    _advice_without_capacity = "Check that the cluster has or may add such nodes, or run again later."

    @functools.cached_property
    def provisioner(self) -> Provisioner:
        return KubernetesJobs()

    def zones(self) -> tuple[str, ...]:
        return (place_of(self._options),)

    def diagnose(self) -> list[Check]:
        known = checked("a cluster is known", lambda: Cluster(self.zones()[0]))
        return [known, *diagnose(self.first_request(self.zones()[0]))] if known.ok else [known]

    def dry_run(self) -> DryRun:
        context, namespace = self._options.kube_context or "the current context", self._options.namespace
        wanted = self.first_request(namespace or "default")
        destination = f"{namespace} in {context}" if namespace else context
        return DryRun(destination, self.provisioner.requests(wanted), {"startup": pod_script()})
