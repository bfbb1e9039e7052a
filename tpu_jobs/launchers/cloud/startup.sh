#!/bin/bash
# Runs as root on each host of a slice. The text never varies: all that differs between jobs is read from metadata.
set -u -o pipefail
export HOME="${HEADRACE_HOME:-/var/lib/headrace}"
mkdir -p "$HOME/code" "$HOME/empty" "$HOME/tpu-logs" && cd "$HOME" || exit 1

# It waits out a quarter of an hour of errors that may pass, but not a refusal.
fetch() {
  curl --fail --silent --show-error --location --connect-timeout 20 --max-time 600 \
    --retry 180 --retry-delay 5 --retry-max-time 900 --retry-connrefused "$@"
}
metadata() {
  fetch --noproxy '*' -H 'Metadata-Flavor: Google' \
    "http://${GCE_METADATA_HOST:-metadata.google.internal}/computeMetadata/v1/instance/$1"
}
# A slice's workers may be numbered only after its first hosts have booted. libtpu reads both keys.
worker_number() {
  for _ in {1..900}; do
    metadata attributes/worker-network-endpoints >/dev/null && metadata attributes/agent-worker-number && return
    sleep 2
  done 2>/dev/null
  return 1
}
# The token goes through a pipe, so that it is in no command line and no log.
google() {
  metadata service-accounts/default/token |
    sed -E 's/.*"access_token" *: *"([^"]+)".*/Authorization: Bearer \1/' | fetch -H @- "$@"
}
upload() { python3 bootstrap.py "$job_folder/host-$host.$2" "$1"; }
report() {
  printf '{"format_version": 1, "kind": "%s", "message": "%s"}' "$1" "$2" >exit.json
  upload exit.json exit.json
}

# The flow's variables, and over them the secret's lines of NAME=value. None is run, and none is kept in a file.
take_variables() {
  local url line answer="" lines status=0
  url=$(metadata attributes/headrace-secret-url)
  # Such a bucket's client has to be installed before anything can be reported.
  [ "$url" = none ] || { get_uv; answer=$(google "$url"); } || status=1
  export "HEADRACE_CLIENT=$(metadata attributes/headrace-client)"
  lines=$(printf %s "$answer" | python3 -c '
import base64, json, re, sys
print(*map("=".join, json.loads(sys.argv[1]).items()), sep="\n", flush=True)
secret = base64.b64decode(json.loads(sys.stdin.read() or "{}").get("payload", {}).get("data", ""))
for line in secret.decode("utf-8-sig").splitlines():
    if found := re.fullmatch(r"(?:export )?(\w+) *= *([\x22\x27]?)(.*)\2", line.strip()):
        print(f"{found[1]}={found[3]}")
' "$(metadata attributes/headrace-defaults)") || status=1
  while IFS= read -r line; do
    [ -z "$line" ] || export "${line?}"
  done <<<"$lines"
  return "$status"
}

# The flow normally releases the slice within the first wait. A TPU that is only shut down may still be billed.
release() {
  for _ in {1..10}; do
    sleep "$grace_seconds"
    google --output /dev/null -X DELETE "$(metadata attributes/headrace-release-url)" 2>>release.log ||
      upload release.log release.log
  done
  shutdown -h now
}

get_uv() {
  command -v uv >/dev/null && return
  fetch "https://github.com/astral-sh/uv/releases/download/0.13.15/uv-$(uname -m)-unknown-linux-gnu.tar.gz" |
    tar -xz --strip-components=1 -C "$HOME" && PATH="$HOME:$PATH"
}

install_job() {
  python3 bootstrap.py "$job_folder/code.tar.gz" >code.tar.gz && tar -xzmf code.tar.gz -C code && get_uv || return
  uv venv --clear --managed-python --python "$(cat code/python-version)" venv &&
    uv pip install --python venv --compile-bytecode --requirements code/requirements.txt
}

# The shutdown script is not sure to run.
pass_on_a_notice() {
  while [ -e job.pid ] && sleep 1; do
    [ "$(metadata preempted)" = TRUE ] && kill "$(cat job.pid)" && return
  done
}

run_job() {
  local job options=(--host "$host" --hosts "$hosts" --address "$(metadata network-interfaces/0/ip)")
  options+=(--lease-seconds "$(metadata attributes/headrace-unwatched-seconds)")
  ulimit -n "$(ulimit -Hn)"
  ulimit -l unlimited
  cd empty || return
  # Naming the platform makes a TPU that does not start an error, where JAX would fall back to the CPU.
  JAX_PLATFORMS="${JAX_PLATFORMS:-tpu,cpu}" PYTHONPATH="$HOME/code" TPU_LOG_DIR="$HOME/tpu-logs" \
    "$HOME/venv/bin/python" -P -m tpu_jobs.host "$job_folder" "${options[@]}" &
  job=$!
  cd "$HOME" && echo "$job" >job.pid
  pass_on_a_notice &
  wait "$job"
}

job_folder=$(metadata attributes/headrace-job)
grace_seconds=$(metadata attributes/headrace-grace-seconds)
hosts=$(metadata attributes/headrace-hosts) host=0
metadata attributes/headrace-bootstrap >bootstrap.py

# The deadline holds whatever becomes of the job, the flow or this script.
{
  sleep "$(metadata attributes/headrace-deadline-seconds)"
  [ -f job.pid ] && kill "$(cat job.pid)"
  release
} &

if ! take_variables; then
  report failed "A host could not read host_secret. Its service account needs roles/secretmanager.secretAccessor." ||
    grace_seconds=$((${grace_seconds%.*} / 10))
elif [ "$hosts" -gt 1 ] && ! host=$(worker_number); then
  host=0
  report lost "A host was never told its place in the slice."
elif [ -e started ]; then
  # After a restart the other hosts have lost this one, so the attempt cannot go on.
  rm -f job.pid
  [ -e finished ] || report lost "A host was restarted."
elif date >started && upload started started &&
  { install_job || install_job; } >setup.log 2>&1 && run_job >>setup.log 2>&1; then
  touch finished
elif [ -e job.pid ]; then
  upload setup.log setup.log
  report lost "A host's supervisor died."
elif [ ! -e setup.log ]; then
  grace_seconds=$((${grace_seconds%.*} / 10)) # the bucket is out of reach, so there is nothing to wait for
else
  upload setup.log log
  report crashed "A host could not install the job."
fi
rm -f job.pid
release
