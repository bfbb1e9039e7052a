"""A PostgreSQL server on loopback that asks for a password."""

import contextlib
import glob
import os
import pathlib
import shutil
import subprocess
import tempfile

import pytest

from tests.support.commands import free_port

PASSWORD = "a-secret-of-the-tests"


@contextlib.contextmanager
def postgres():
    """Gives the URL of a database that an ordinary user owns."""
    initdb = max(glob.glob("/usr/lib/postgresql/*/bin/initdb"), default=shutil.which("initdb"))
    if not initdb:
        pytest.skip("needs PostgreSQL's initdb")
    programs, port = pathlib.Path(initdb).resolve().parent, free_port()
    with tempfile.TemporaryDirectory() as folder:  # pytest's own folders are closed to other users
        user = "nobody" if os.geteuid() == 0 else None  # it refuses to run as root
        if user:
            shutil.chown(folder, user)

        def run(program, *arguments):
            subprocess.run([programs / program, *arguments], user=user, cwd=folder, check=True, capture_output=True)

        run(
            "initdb",
            "data",
            "--username=admin",
            "--auth-local=trust",
            "--auth-host=scram-sha-256",
            "--no-sync",
            "-EUTF8",
        )
        options = f"-h 127.0.0.1 -p {port} -k {folder} -F"
        run("pg_ctl", "-D", "data", "-l", "log", "-o", options, "start")
        try:
            statements = f"create user prefect password '{PASSWORD}'", "create database prefect owner prefect"
            run("psql", "-h", folder, "-p", str(port), "-U", "admin", "postgres", *(f"-c{each}" for each in statements))
            yield f"postgresql+asyncpg://prefect:{PASSWORD}@127.0.0.1:{port}/prefect"
        finally:
            run("pg_ctl", "-D", "data", "-m", "immediate", "stop")
