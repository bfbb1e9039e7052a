"""A model of Kubernetes' Jobs for a controlled clock. The drills use the real control plane."""

import uuid

from tests.support.cloud.resources import Refused, Resource

_EVICTED = {
    "reason": "PodFailurePolicy",
    "message": "Pod has condition DisruptionTarget matching FailJob rule at index 0",
}
_FAILED = {"reason": "BackoffLimitExceeded", "message": "Job has reached the specified backoff limit"}
_LATE = {"reason": "DeadlineExceeded", "message": "Job was active longer than specified deadline"}


class Job(Resource):
    def __init__(self, cloud, path, body):
        self.hosts, self.uid, self.failure, self.ended_at = body["spec"]["completions"], uuid.uuid4().hex, None, None
        self.metadata = body["metadata"]["annotations"] | {"startup-script": ""}
        super().__init__(cloud, path, body)

    def tick(self):
        super().tick()
        now, spec = self.cloud.now(), self.body["spec"]
        if not self.failure and self.stage >= 4:
            self.failure = _EVICTED
        elif not self.failure and any(host.has_died for host in self.machines):
            self.failure, self.notice_seconds = _FAILED, spec["template"]["spec"]["terminationGracePeriodSeconds"]
        elif not self.failure and now > self.created_at + spec["activeDeadlineSeconds"]:
            self.failure, self.notice_seconds = _LATE, 0
        if self.failure or self._is_complete():
            self.ended_at = self.ended_at or now
            self.deleted |= now > self.ended_at + spec["ttlSecondsAfterFinished"]

    def _is_complete(self):
        return self.machines and all(host.ended_at for host in self.machines)

    def _pod_status(self, host):
        if not host:
            reason = {"reason": "Unschedulable", "message": "0/3 nodes are available: 3 Insufficient google.com/tpu."}
            return {"phase": "Pending", "conditions": [{"type": "PodScheduled", "status": "False"} | reason]}
        if host.has_died:
            return {"phase": "Failed", "containerStatuses": [{"state": {"terminated": {"reason": "Error"}}}]}
        return {"phase": "Succeeded" if host.ended_at else "Running" if host.is_on else "Pending"}

    def pods(self):
        hosts = self.machines or [None] * self.hosts
        return [{"status": self._pod_status(host)} for host in hosts] if 0 < self.stage < 5 else []

    def view(self):
        conditions = [{"type": "FailureTarget", "status": "True"} | self.failure] if self.failure else []
        conditions += [{"type": "Complete", "status": "True"}] if self._is_complete() and not self.failure else []
        metadata = self.body["metadata"] | {"uid": self.uid} | ({"deletionTimestamp": "set"} if self.deleted else {})
        return {"metadata": metadata, "spec": {"suspend": False}, "status": {"conditions": conditions}}


class ClusterApi:
    def __init__(self, cloud):
        self._cloud, self._owners = cloud, {}

    @property
    def services(self):
        """The garbage collector removes those whose owner is gone."""
        uids = {job.uid for job in self._cloud.resources.values() if isinstance(job, Job)}
        return {path for path, owner in self._owners.items() if owner in uids or owner is None}

    def _service(self, method, path, body):
        path = f"{path}/{body['metadata']['name']}" if method == "POST" else path
        if (path in self.services) == (method == "POST"):
            raise Refused(409 if method == "POST" else 404, path)
        if method == "POST":
            self._owners[path] = next((each["uid"] for each in body["metadata"].get("ownerReferences", ())), None)
        if method == "DELETE":
            del self._owners[path]
        return {"kind": "Service"}

    def answer(self, method, path, query, body):
        jobs, kind = self._cloud.resources, path.partition("/namespaces/")[2].split("/")[1]
        if kind == "services":
            return self._service(method, path, body)
        if kind in ("pods", "events"):
            chosen = (job for job in jobs.values() if query.get("labelSelector", "").endswith(f"={job.name}"))
            return {"items": [pod for job in chosen for pod in job.pods()]}
        if method == "POST":
            if (path := f"{path}/{body['metadata']['name']}") in jobs:
                raise Refused(409, "already exists")
            jobs[path] = Job(self._cloud, path, body)
            self._cloud.created.append(jobs[path])
        elif path.endswith("/jobs"):
            return {"items": [job.view() for job in jobs.values()]}
        elif path not in jobs:
            raise Refused(404, "not found")
        elif method == "DELETE":
            jobs[path].delete(query)
        return jobs[path].view()
