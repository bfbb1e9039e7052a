import ast
import importlib.metadata
import pathlib
import subprocess
import sys
import tomllib

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = pathlib.Path(__file__).parents[1]
SETTINGS = tomllib.loads((ROOT / "pyproject.toml").read_text())
OURS = SETTINGS["tool"]["hatch"]["build"]["targets"]["wheel"]["packages"]


def imported_names():
    for path in (path for package in OURS for path in (ROOT / package).rglob("*.py")):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                yield from (each.name for each in node.names)
            elif isinstance(node, ast.ImportFrom):
                yield from (f"{node.module}.{each.name}" for each in node.names)


def test_every_package_that_is_imported_is_declared():
    project = SETTINGS["project"]
    listed = [
        *project["dependencies"],
        *(each for extra in project["optional-dependencies"].values() for each in extra),
    ]
    declared = {canonicalize_name(Requirement(each).name) for each in listed}
    providers = importlib.metadata.packages_distributions()
    # Many packages share the name `google`.
    of_google = {
        ".".join(file.parts[: 3 if file.parts[1] == "cloud" else 2])
        for name in declared & {*map(canonicalize_name, providers["google"])}
        for file in importlib.metadata.files(name)
        if file.parts[0] == "google"
    }

    def is_declared(name):
        top = name.partition(".")[0]
        if top == "google":
            return any(f"{name}.".startswith(f"{each}.") for each in of_google)
        return top in (*OURS, *sys.stdlib_module_names) or declared & {
            *map(canonicalize_name, providers.get(top, [top]))
        }

    assert not {name for name in imported_names() if not is_declared(name)}


@pytest.mark.parametrize("module", ["tpu_jobs.supervisor", "tpu_jobs.trainer", "tpu_jobs.watching.control"])
def test_both_sides_of_a_job_start_without_the_heavy_libraries(module):
    heavy = {"jax", "tensorflow", "numba", "gcsfs", "google.auth", "kubernetes"}
    program = f"import sys, {module}; print(*{heavy} & {{*sys.modules}})"
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.stdout == "\n", done.stderr
