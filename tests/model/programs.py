"""Finds llama.cpp's server. Run as a script, it installs that and fetches the model."""

import shutil
import subprocess
import sys
from pathlib import Path

CACHE = Path.home() / ".cache" / "perdure-local-model"

ADVICE = (
    "The model tests need `llama-server`. Install micromamba or conda and run `make test-model` "
    "again, or install llama.cpp yourself (`brew install llama.cpp`) and put it on the PATH."
)


def llama_server():
    return shutil.which("llama-server") or shutil.which("llama-server", path=CACHE / "programs/bin")


def install():
    tool = next(filter(None, map(shutil.which, ["micromamba", "mamba", "conda"])), None)
    if tool and not llama_server():
        print(f"Installing llama.cpp for the tests, under {CACHE}", flush=True)
        where = ["-p", CACHE / "programs", "-c", "conda-forge"]
        subprocess.run([tool, "create", "-y", "-q", *where, "llama.cpp=*=cpu*"])
    if not llama_server():
        return ADVICE
    from tests.model.local_model import prepare

    return prepare()


if __name__ == "__main__":
    sys.exit(install())
