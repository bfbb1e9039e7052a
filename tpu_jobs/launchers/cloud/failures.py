"""The one table of what each error and state of a cloud means, and so what the launcher does about it."""

import re
from typing import Literal, NamedTuple

State = Literal[
    # Nothing to do.
    "absent", "waiting", "starting", "running",
    # Its hosts are stopped or ending, and their silence means nothing. Wait to hear what comes of it.
    "held",
    # Try again.
    "busy",
    # The node tries again. Stop and tell the user after ten minutes.
    "node_retries",
    # Try another zone, and come back to this one later.
    "no_capacity",
    # Try another zone. Stop and tell the user once every zone has said so.
    "no_quota", "refused",
    # Like the next two; but for one that never ran, first wait to hear why.
    "stopping",
    # Resume on another slice; or, for one that never ran, try another zone.
    "preempted", "lost", "node_failed",
    # Somebody meant it to end, so stop and tell the user.
    "cancelled",
    # A host ran and failed. Resume on another slice, unless no host of the run has ever reached the bucket.
    "crashed",
    # Stop and tell the user; but if the job had got to its steps, resume on another slice.
    "failed", "out_of_memory",
]  # fmt: skip
Source = Literal[
    "error", "queued_resource", "machine", "topology", "host", "pod", "pod_creation", "workload", "sbatch", "slurm"
]

ZONE_REFUSALS: tuple[State, ...] = ("no_quota", "refused")


class SliceStatus(NamedTuple):
    state: State
    detail: str = ""


class _Row(NamedTuple):
    pattern: str
    state: State
    explanation: str = "{}"  # around the service's own words


# For each source, the first row that matches holds.
_TABLE: dict[Source, tuple[_Row, ...]] = {
    # An answer as "HTTP 503: ...", or a failed operation as "code 13: ..." or "QUOTA_EXCEEDED: ...".
    # The codes alone do not tell quota, capacity and permission apart.
    "error": (
        _Row(r"per minute|per \d+ seconds|rate ?limit|e\.g\. check quota", "busy"),
        _Row(r"quota project", "refused"),
        _Row(r"IN_USE_ADDRESSES", "no_quota", "{} (each host takes one, unless external_ips=false)"),
        _Row(r"quota|reached \w+ limit", "no_quota"),
        _Row(r"state PREEMPTED|due to preemption|^UNSUPPORTED_OPERATION", "no_capacity"),
        _Row(r"capacity|stockout|pool_exhausted|enough resources|VM_MIN_COUNT_NOT_REACHED", "no_capacity"),
        _Row(r"^HTTP (408|429|5\d\d):", "busy"),
        # Deadline exceeded, resource exhausted, aborted, internal and unavailable. 13 is how a large slice is refused.
        _Row(r"^code (4|8|10|13|14):|INTERNAL_ERROR|SERVICE_UNAVAILABLE", "no_capacity"),
        _Row(r"", "refused"),
    ),
    # The state, and who caused it. FAILED comes with an error, and may follow SUSPENDING.
    "queued_resource": (
        _Row(r"^ACTIVE", "running"),
        _Row(r"^PROVISIONING", "starting"),
        _Row(r"^DELETING|^SUSPEND.* by USER", "absent"),
        _Row(r"^SUSPENDING", "stopping", ""),
        _Row(r"^SUSPENDED", "preempted", ""),
        _Row(r"", "waiting"),
    ),
    "machine": (
        _Row(r"^RUNNING", "running"),
        _Row(r"^(PROVISIONING|STAGING)", "starting"),
        _Row(r"STOP|SUSPEND|TERMINATED|DEPROVISIONING", "preempted", ""),
        _Row(r"", "waiting"),
    ),
    # Of the links between a group's machines, once those all run.
    "topology": (
        _Row(r"^ACTIVE", "running"),
        _Row(r"^(FAILED|DEACTIVATING)", "lost", "its topology is {}"),
        _Row(r"", "starting", "its topology is {}"),
    ),
    # The reasons and messages of a Kubernetes Job and all its pods. A cause comes before its effects.
    "pod": (
        _Row(r"^OOMKilled", "out_of_memory", "a pod was killed for lack of memory ({})"),
        _Row(r"^Evicted.*low on resource: memory", "out_of_memory", "a pod was evicted for lack of memory ({})"),
        _Row(r"^Evicted.*ephemeral local storage", "failed", "a pod's disk is too small ({}); raise disk_gb"),
        _Row(r"^(InvalidImageName|ErrImageNeverPull)", "failed", "the image cannot be pulled ({})"),
        _Row(
            r"^(ErrImagePull|ImagePullBackOff).*(not found|(manifest|name) unknown|denied|unauthorized|forbidden)",
            "failed",
            "the image cannot be pulled ({})",
        ),
        _Row(
            r"^(StartError|RunContainerError).*(not found|no such file)|^CreateContainerConfigError",
            "failed",
            "the image does not start ({})",
        ),
        _Row(r"^(Evict|Preempt|Terminat(ed|ion)|Deletion|NodeShutdown)", "preempted", "a pod was evicted ({})"),
        _Row(r"^PodFailurePolicy.*DisruptionTarget", "preempted", "a pod was evicted ({})"),
        _Row(r"^DeadlineExceeded", "preempted", "it has passed its deadline ({})"),
        _Row(r"^Error", "crashed", "a pod failed ({})"),
        _Row(r"^(StartError|BackoffLimitExceeded|UnexpectedAdmissionError|OutOf)", "lost", "a pod failed ({})"),
        _Row(r"^(ErrImagePull|ImagePullBackOff)", "node_retries", "the image cannot be pulled ({})"),
        _Row(r"^(Create|Run)ContainerError", "node_retries", "the image does not start ({})"),
        _Row(r"^Unschedulable", "waiting", "a pod is unschedulable ({})"),
        _Row(r"", "starting", "the pods are starting"),
    ),
    # Why the Job's controller could not make a pod.
    "pod_creation": (
        _Row(r"exceeded quota|failed calling webhook|timeout|try again", "waiting", "no pod can be made yet ({})"),
        _Row(r"", "failed", "no pod can be made ({})"),
    ),
    # Why Kueue has not admitted a Job.
    "workload": (
        _Row(r"ephemeral-storage unavailable in", "failed", "its queue has no quota for disk ({}); unset disk_gb"),
        _Row(r"unavailable in ClusterQueue|Queue \S+ doesn't exist", "failed", "its queue can never admit it ({})"),
        _Row(r".", "waiting", "it is queued ({})"),
        _Row(r"", "waiting", "it is queued"),
    ),
    # Why Slurm has not taken a job.
    "sbatch": (
        _Row(r"Submit\w*Limit|MaxSubmit|not available \((down|inactive)", "no_capacity"),
        _Row(r"", "failed"),
    ),
    # A Slurm job's state and reason; and for one that has ended, each line of its output. Slurm's own state for a lack
    # of memory depends on the cluster's set-up.
    "slurm": (
        _Row(
            r"^OUT_OF_MEMORY|oom.kill|: Out Of Memory|exceeded.* memory limit",
            "out_of_memory",
            "it ran out of memory ({}); ask for more in slurm_options",
        ),
        _Row(r"^(TIMEOUT|DEADLINE)", "preempted", "it has reached its time limit ({})"),
        _Row(r"^PREEMPTED", "preempted", "another job needed its nodes ({})"),
        _Row(r"^(NODE|BOOT)_FAIL", "node_failed"),
        _Row(r"^CANCELLED", "cancelled"),
        _Row(r"^(FAILED|SPECIAL_EXIT|REVOKED)", "crashed", "it ended ({})"),
        _Row(r"^(COMPLETING|COMPLETED|SUSPENDED|STOPPED)", "held"),  # on NFS, the hosts' records may show late
        _Row(
            r"^PENDING.*(Wall|PartitionTimeLimit)", "failed", "its time limit is too long ({}); lower max_slice_hours"
        ),
        _Row(
            r"^PENDING.*(PerJob|Partition(NodeLimit|Config)|InvalidQOS|NotAllowed|NeverSatisfied)",
            "failed",
            "it can never start ({})",
        ),
        _Row(r"^(PENDING|REQUEUE|RESV_DEL_HOLD)", "waiting"),
        _Row(r"^CONFIGURING", "starting"),
        _Row(r"", "running"),
    ),
    # What a host's trainer crashed with.
    "host": (
        _Row(r"TPU initialization failed|No accelerator found|SIGSEGV|SIGBUS", "lost", "A chip seems to be bad: {}"),
        _Row(r"", "failed"),
    ),
}


def classify(source: Source, *sayings: str) -> SliceStatus:
    """What the service's words mean. Of several sayings, the one that comes first in the table counts."""
    matches = (
        SliceStatus(row.state, row.explanation.format(words))
        for row in _TABLE[source]
        for words in sayings or [""]
        if re.search(row.pattern, words, re.IGNORECASE | re.DOTALL)
    )
    return next(matches)
