#!/bin/bash
# Runs on a preemption notice: has the job save, and holds the shutdown while it does.
job=$(cat "${HEADRACE_HOME:-/var/lib/headrace}/job.pid") && kill "$job" || exit 0
while kill -0 "$job" 2>/dev/null; do sleep 0.2; done
