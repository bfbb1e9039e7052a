"""What a job and its watcher tell each other, through the job's folder. Nothing here imports JAX or a cloud's client.

`job_folder` names the files, and `spec` says what they hold. `history` adds up the attempts of a run. `outages` says
how long each side waits for the other's storage. `host` is what the training code sees of the process around it.
"""
