"""`uv` without downloads. It links exactly the pinned packages from this environment, so a gap in the pins shows.

Given the path of a real uv, it only replaces the downloads of Python and a device's plugin.
"""

import hashlib
import importlib.metadata
import os
import pathlib
import re
import subprocess
import sys
import sysconfig
import tempfile
import venv

real_uv, *arguments = sys.argv[1:]


def option(name):
    return arguments[arguments.index(name) + 1]


def linked_packages(requirements):
    folder = pathlib.Path(os.environ["LINKED_PACKAGES"], hashlib.sha256(requirements.encode()).hexdigest())
    if not folder.exists():
        scratch = pathlib.Path(tempfile.mkdtemp(dir=folder.parent))
        for name, version in (line.split("==") for line in requirements.splitlines()):
            package = importlib.metadata.distribution(name)
            assert package.version == version
            for top in {line.split(",")[0].split("/")[0] for line in package.read_text("RECORD").splitlines()} - {".."}:
                if not (scratch / top).is_symlink():
                    (scratch / top).symlink_to(package.locate_file(top))
        subprocess.run(["mv", "-nT", scratch, folder])  # another host may have been faster
    return folder


if os.environ.get("PACKAGE_INDEX_IS_DOWN"):
    sys.exit("error: Failed to fetch the package index")
if arguments[0] == "venv":
    assert option("--python") == sysconfig.get_python_version()
    venv.create(arguments[-1], clear=True, symlinks=True)
elif "--target" in arguments:
    pathlib.Path(option("--target")).symlink_to(linked_packages(pathlib.Path(option("--requirements")).read_text()))
else:
    pins = pathlib.Path(option("--requirements"))
    pathlib.Path("asked-for.txt").write_text(pins.read_text())
    without_plugin, found = re.subn(r"jax\[(tpu|cuda13)\]==", "jax==", pins.read_text())
    assert found
    pins.write_text(without_plugin)
    if real_uv:
        os.execv(real_uv, [real_uv, *arguments])
    (site_packages,) = pathlib.Path(option("--python")).glob("lib/*/site-packages")
    (site_packages / "linked.pth").write_text(str(linked_packages(pins.read_text())))
