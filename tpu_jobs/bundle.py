"""The running code and the versions of what it needs, as one archive that a machine installs from."""

import functools
import gzip
import hashlib
import importlib.metadata
import importlib.resources
import importlib.util
import io
import pathlib
import sys
import tarfile
from collections.abc import Iterable

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

from configs.run_config import RunConfig
from headrace.errors import SettingsError
from headrace.privacy.redaction import LIBRARIES
from tpu_jobs.accelerators import slice_of

_JOB_PACKAGES = ("headrace", "configs", "tpu_jobs")
_NOT_FOR_THE_JOB = {
    "prefect",
    "starlette",
    "uvicorn",
    "cyclopts",
    "google-cloud-compute",
    "google-cloud-tpu",
    "tensorflow",
}
_SAME_VERSIONS = "A slice's hosts install the versions of packages that are installed here"


@functools.cache
def _source_files() -> dict[str, bytes]:
    """Read from where they were imported, so a checkout, a wheel and a git install are all the same."""
    files = {}
    for package in _JOB_PACKAGES:
        folder = pathlib.Path(str(importlib.resources.files(package)))
        for path in sorted(folder.rglob("*")):
            if path.suffix in (".py", ".pyi", ".yaml", ".sh"):
                files[path.relative_to(folder.parent).as_posix()] = path.read_bytes()
    return files


def code_version() -> str:
    digest = hashlib.sha256(repr(_source_files()).encode()).hexdigest()
    return f"{importlib.metadata.version('headrace')}+{digest[:12]}"


def _needs(name: str, extra: str) -> list[Requirement]:
    listed = map(Requirement, importlib.metadata.requires(name) or ())
    return [each for each in listed if not each.marker or each.marker.evaluate({"extra": extra})]


def _pin(requirement: Requirement, needed_by: str | None) -> str:
    """pip installs a version that another package rules out, and only warns. A host's uv refuses it."""
    try:
        version = importlib.metadata.version(requirement.name)
    except importlib.metadata.PackageNotFoundError as error:
        raise SettingsError(f"{_SAME_VERSIONS}, and {requirement.name} is missing. Install it.") from error
    if Version(version).local:
        raise SettingsError(
            f"{_SAME_VERSIONS}, and PyPI has no {requirement.name} {version}. Install one of its releases."
        )
    if needed_by and not requirement.specifier.contains(version, prereleases=True):
        needer = f"{needed_by} {importlib.metadata.version(needed_by)}"
        raise SettingsError(
            f"{_SAME_VERSIONS}, and those conflict: {needer} needs {requirement.name}{requirement.specifier}, "
            f"but this is {version}. Mend what `pip check` lists."
        )
    return version


def _pins(requirements: Iterable[Requirement]) -> dict[str, str]:
    """With all that they need, at the versions that are running here."""
    pending: list[tuple[Requirement, str | None]] = [(each, None) for each in requirements]
    pins: dict[str, str] = {}
    seen: set[tuple[str, str]] = set()
    while pending:
        requirement, needed_by = pending.pop()
        name = canonicalize_name(requirement.name)
        pins[name] = _pin(requirement, needed_by)
        for key in {(name, extra) for extra in ("", *requirement.extras)} - seen:
            seen.add(key)
            pending += [(each, name) for each in _needs(*key)]
    return pins


def _as_lines(pins: dict[str, str]) -> str:
    return "".join(f"{name}=={version}\n" for name, version in sorted(pins.items()))


@functools.cache
def pinned(requirement: str) -> str:
    return _as_lines(_pins([Requirement(requirement)]))


def locked_requirements(with_tensorflow: bool, extras: tuple[str, ...], jax_extra: str) -> str:
    """Every package that the job needs. JAX pins its device's plugin itself."""
    left_out = _NOT_FOR_THE_JOB - ({"tensorflow"} if with_tensorflow else set())
    pins = _pins(each for extra in ("", *extras) for each in _needs("headrace", extra) if each.name not in left_out)
    pins[f"jax[{jax_extra}]"] = pins.pop("jax")
    return _as_lines(pins)


@functools.cache
def build_bundle(with_tensorflow: bool, extras: tuple[str, ...] = (), jax_extra: str = "tpu") -> bytes:
    """Built once, so that an upgrade during a long run changes nothing for its later attempts."""
    files = _source_files() | {
        "requirements.txt": locked_requirements(with_tensorflow, extras, jax_extra).encode(),
        "python-version": f"{sys.version_info.major}.{sys.version_info.minor}".encode(),
    }
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w") as archive:
        for name, content in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return gzip.compress(packed.getvalue(), mtime=0)


def bundle_for(config: RunConfig) -> bytes:
    is_needed: dict[str, object] = {"eval": config.training.eval_tasks, "redact": LIBRARIES.keys() & config.data.redact}
    is_needed["s3"] = importlib.util.find_spec("boto3")  # a stored run may name a path there that no setting does
    extras = tuple(extra for extra in is_needed if is_needed[extra])
    return build_bundle(config.pipeline.dataset_type == "tfds", extras, slice_of(config).device.jax_extra)
