"""Finds Temporal's command, which holds its dev server. Run as a script, it installs that."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

if not __package__:
    sys.path[0] = str(Path(__file__).parents[2])

from tests.support.postgres_programs import CACHE

ADVICE = (
    "The tests need the `temporal` command. Install micromamba or conda and run `make test` again, "
    "or install it yourself (`brew install temporal`) and put it on the PATH."
)


def find():
    return shutil.which("temporal") or shutil.which("temporal", path=CACHE / "temporal/bin")


def install():
    """A missing server fails CI. Elsewhere its tests are skipped."""
    tool = next(filter(None, map(shutil.which, ["micromamba", "mamba", "conda"])), None)
    if tool and not find():
        print(f"Installing Temporal for the tests, under {CACHE}", flush=True)
        where = ["-p", CACHE / "temporal", "-c", "conda-forge"]
        subprocess.run([tool, "create", "-y", "-q", *where, "temporalio-cli"])
    if not find():
        print(ADVICE, file=sys.stderr)
    return int(not find() and bool(os.environ.get("CI")))


if __name__ == "__main__":
    sys.exit(install())
