import os
import shutil
import subprocess
from hashlib import sha256
from pathlib import Path

import pytest

SOURCE = Path(__file__).parent / "js"

pytestmark = pytest.mark.skipif(
    not shutil.which("npm") and not os.environ.get("CI"), reason="Node is not installed"
)


@pytest.fixture(scope="session")
def script(tmp_path_factory):
    """flows.js, beside the locked client, which is installed once and outside the checkout."""
    digest = sha256((SOURCE / "package-lock.json").read_bytes()).hexdigest()[:12]
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    installed = cache / "perdure-tests" / f"npm-{digest}"
    if not installed.exists():
        staged = shutil.copytree(SOURCE, installed.with_suffix(f".{os.getpid()}"))
        subprocess.run(
            ["npm", "ci", "--ignore-scripts", "--no-audit", "--no-fund", "--prefer-offline"],
            cwd=staged,
            check=True,
        )
        try:
            staged.rename(installed)
        except OSError:  # another test process was first
            shutil.rmtree(staged)
    folder = shutil.copytree(SOURCE, tmp_path_factory.mktemp("npm") / "js")
    (folder / "node_modules").symlink_to(installed / "node_modules")
    return folder / "flows.js"


@pytest.mark.slow("temporal", "postgres")
def test_the_npm_client_goes_through_the_main_flows(server, script):
    ran = subprocess.run(["node", script, server.url], capture_output=True, text=True)
    assert (ran.returncode, ran.stdout) == (0, "done\n"), ran.stderr
