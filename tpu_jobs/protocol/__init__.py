"""What a job and its watcher tell each other, through the job's folder. Nothing here imports JAX or a cloud's client.

`job_folder` names the files and says how long each side waits, and `spec` says what the files hold. `history` adds up
the attempts of a run. `host` is what the training code sees of the process around it.
"""
