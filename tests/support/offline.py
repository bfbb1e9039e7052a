import os
import pathlib


def offline_variables():
    lines = (pathlib.Path(__file__).parents[1] / "offline.env").read_text().splitlines()
    return dict(line.split("=", 1) for line in lines if not line.startswith("#"))


def stay_offline():
    os.environ.update(offline_variables())
    for name in ("GOOGLE_APPLICATION_CREDENTIALS", "PREFECT_API_URL", "PREFECT_API_KEY", "PREFECT_PROFILE"):
        os.environ.pop(name, None)
    for name in ("AWS_PROFILE", "AWS_SESSION_TOKEN", "AWS_ENDPOINT_URL_S3"):
        os.environ.pop(name, None)
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
