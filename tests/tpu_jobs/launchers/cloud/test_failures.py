import pytest

from tpu_jobs.launchers.cloud.failures import classify


@pytest.mark.parametrize(
    ("source", "words", "state"),
    [
        ("error", "code 13: an internal error has occurred", "no_capacity"),
        ("error", "HTTP 429: Quota exceeded for quota metric 'Read requests' and limit 'per minute'", "busy"),
        ("error", "HTTP 429: Quota limit 'TPUV6EPreemptiblePerProjectPerZoneForTPUAPI' has been exceeded", "no_quota"),
        ("error", "HTTP 403: The API requires a quota project, which is not set by default", "refused"),
        ("error", "HTTP 403: User does not have permission to submit requests into this queue", "refused"),
        ("error", "code 7: The caller does not have permission", "refused"),
        ("error", "HTTP 400: Machine type with name 'ct6e-standard-4t' does not exist in zone 'us-a1-b'", "refused"),
        ("error", "VM_MIN_COUNT_NOT_REACHED: Requested minimum; QUOTA_EXCEEDED: Quota 'TPUS' exceeded", "no_quota"),
        ("error", "HTTP 503: The zone does not have enough resources available to fulfill the request", "no_capacity"),
        ("error", "HTTP 503: The service is currently unavailable {0}", "busy"),
        ("queued_resource", "SUSPENDED by USER", "absent"),
        ("topology", "ACTIVATING", "starting"),
        (
            "host",
            "JaxRuntimeError: UNKNOWN: TPU initialization failed: open(/dev/vfio/0): Device or resource busy",
            "lost",
        ),
        ("pod", "Evicted: The node was low on resource: memory. Threshold quantity: 100Mi", "out_of_memory"),
        ("pod", "Evicted: Pod ephemeral local storage usage exceeds the total limit of containers 1Gi", "failed"),
        ("pod", "Terminated: Pod was terminated in response to imminent node shutdown.", "preempted"),
        ("pod", "CreateContainerError: context deadline exceeded", "node_retries"),
        ("pod", "ErrImagePull: rpc error: code = Unknown desc = dial tcp: i/o timeout", "node_retries"),
        ("pod", 'StartError: exec: "python3": executable file not found in $PATH', "failed"),
        ("workload", "Inadmissible: LocalQueue night doesn't exist", "failed"),
        ("workload", "Inadmissible: ClusterQueue tpus is inactive", "waiting"),
        ("host", "KeyError: 'embedding'", "failed"),
    ],
)
def test_what_the_services_and_libtpu_say(source, words, state):
    assert classify(source, words).state == state
