"""The trainer process of one host. `tpu_jobs.host` starts it, and hears from it through a pipe."""

import argparse
import gc
import json
import logging
import os
import re
import signal
import sys
import textwrap
import threading
import time
import traceback
from typing import IO, Any, NoReturn

from headrace import storage
from headrace.errors import counted
from tpu_jobs.accelerators import gpu_environment
from tpu_jobs.host import parse_arguments
from tpu_jobs.protocol.host import Activity, Host, quiet_tensorflow
from tpu_jobs.protocol.job_folder import ERROR_LINE, JOB_OUTAGE_TIMEOUT_SECONDS, JobFolder
from tpu_jobs.protocol.spec import ExitRecord, JobSpec

_COORDINATOR_PORT = 8482


def _die_with_supervisor() -> NoReturn:
    os.read(0, 1)  # returns when the supervisor's end of the pipe closes, however that died
    os._exit(1)


def _tell(status: IO[str], **message: object) -> None:
    print(json.dumps(message), file=status, flush=True)


def _rendezvous(arguments: argparse.Namespace, status: IO[str]) -> str:
    """Hosts find each other through the job's folder, however far apart they start. Gives the coordinator's address."""
    job = JobFolder(arguments.job)
    hosts = range(arguments.hosts)
    storage.write(job.address(arguments.host), arguments.address.encode())
    announced = set()
    while True:
        files = {file.path for file in storage.list_folder(job.path).files}
        if all(job.address(host) in files for host in hosts):
            address = storage.read(job.address(0)).decode()
            if address.count(":") == 1:
                return address
            return f"[{address}]:{_COORDINATOR_PORT}" if ":" in address else f"{address}:{_COORDINATOR_PORT}"
        if missing := sum(job.heartbeat(host) not in files for host in hosts):
            _tell(status)  # a machine that is late is no hang of this one
            if missing not in announced:
                announced.add(missing)
                print(f"Waiting for {counted(missing, 'host')} to start.", file=sys.stderr)
        time.sleep(1)


def _train(arguments: argparse.Namespace, status: IO[str]) -> ExitRecord:
    storage.wait_out_outages(JOB_OUTAGE_TIMEOUT_SECONDS)
    spec = JobSpec.load(JobFolder(arguments.job).spec)
    os.environ.update(spec.libtpu_environment() | gpu_environment(spec.gpu_bytes))
    import jax

    from tpu_jobs.staging import keep_compilations_in

    keep_compilations_in(f"{spec.config.cache_dir}/xla")
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)  # so that a second night compiles nothing
    # SIGTERM is ours to handle: the hosts spread the notice among themselves.
    jax.config.update("jax_enable_preemption_service", False)
    if arguments.hosts > 1:
        coordinator = arguments.coordinator or _rendezvous(arguments, status)
        own: Any = {"coordinator_bind_address": coordinator, "cluster_detection_method": "deactivate"}
        # An outage of storage may hold a host up between their rendezvous and here.
        own["initialization_timeout"] = own["shutdown_timeout_seconds"] = JOB_OUTAGE_TIMEOUT_SECONDS
        jax.distributed.initialize(coordinator, arguments.hosts, arguments.host, **own)
    from tpu_jobs.work import do_work

    stop = threading.Event()

    def on_progress(done: int, planned: int) -> None:
        # Until the first step there is nothing to save, and SIGTERM may simply end the process.
        if not spec.only_scores:
            signal.signal(signal.SIGTERM, lambda *_: stop.set())
        _tell(status, steps_done=done, steps_planned=planned)

    def on_activity(activity: Activity) -> None:
        _tell(status, activity=activity, since=time.monotonic())

    host = Host(arguments.host == 0, stop.is_set, on_progress, on_activity)
    result = do_work(spec, JobFolder(arguments.job), host)
    if jax.process_count() > 1:
        jax.distributed.shutdown()  # a barrier: the coordinator must outlive the others' last collective
    if result is None:
        return ExitRecord(kind="preempted", message="The job was told to stop.")
    return ExitRecord(kind="completed", result=result)


def _log_message(error: Exception, record: ExitRecord) -> str:
    if re.search(r"Gloo [\w-]+ failed", str(error)):  # the watcher names the host that is gone
        return f"This host has lost contact with another. {record.message}"
    return traceback.format_exc() if record.kind == "crashed" else textwrap.indent(record.message, ERROR_LINE)


def _report_unraisable(details: "sys.UnraisableHookArgs") -> None:
    # After one write of a checkpoint has failed, each of TensorStore's others finds its event loop closed.
    if str(details.exc_value) != "Event loop is closed":
        sys.__unraisablehook__(details)


def main() -> NoReturn:
    arguments = parse_arguments()
    quiet_tensorflow()
    gc.set_threshold(50_000)  # at the default of 700, collecting takes a sixth of the time to import and trace
    threading.Thread(target=_die_with_supervisor, daemon=True).start()
    logging.basicConfig(format="%(message)s", level=logging.WARNING)
    logging.getLogger("absl").setLevel(logging.CRITICAL)  # Orbax logs a traceback for each error that it also raises
    sys.unraisablehook = _report_unraisable
    logging.getLogger("tpu_jobs").setLevel(logging.INFO)
    with open(arguments.status, "w") as status:
        try:
            record = _train(arguments, status)
        except Exception as error:
            record = ExitRecord.of_error(error)
            print(_log_message(error, record), file=sys.stderr)
        _tell(status, exit=record.model_dump(mode="json"))
    # A normal exit would wait for hosts that may be gone.
    os._exit(record.kind != "completed")


if __name__ == "__main__":
    main()
