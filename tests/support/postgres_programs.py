"""Finds Postgres with pgvector, and PgBouncer. Run as a script, it installs what is missing."""

import os
import pwd
import shutil
import subprocess
import sys
from functools import cache
from pathlib import Path

# Not under the home folder: Postgres refuses to run as root, and nobody else may enter root's.
CACHE = Path(os.environ.get("PERDURE_TEST_CACHE", f"/var/tmp/perdure-postgres-{os.getuid()}"))

POSTGRES_ADVICE = (
    "The tests need the Postgres server programs, 14 or newer, with pgvector. Install micromamba "
    "or conda and run `make test` again, or install them yourself (`apt-get install postgresql-17 "
    "postgresql-17-pgvector`, `brew install postgresql@17 pgvector`) and put `initdb` on the PATH."
)
PGBOUNCER_ADVICE = (
    "The tests need PgBouncer. Run `make test` on Debian or Ubuntu after `apt-get update`, or "
    "install it yourself (`apt-get install pgbouncer`, `brew install pgbouncer`)."
)


def unprivileged():
    """Arguments for `subprocess` that keep a server from running as root."""
    if os.getuid():
        return {}
    nobody = pwd.getpwnam("nobody")
    return {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}


def _output(*command, **options):
    try:
        done = subprocess.run(command, capture_output=True, text=True, check=True, **options)
    except (OSError, subprocess.CalledProcessError):
        return ""
    return done.stdout.strip()


def _cache():
    CACHE.mkdir(mode=0o755, parents=True, exist_ok=True)
    if CACHE.stat().st_uid != os.getuid():
        raise RuntimeError(f"{CACHE} belongs to another user. Set PERDURE_TEST_CACHE.")
    return CACHE


def _find_postgres():
    on_path = [Path(found).resolve().parent for found in [shutil.which("initdb")] if found]
    packaged = sorted(Path("/usr/lib/postgresql").glob("*/bin"), reverse=True)
    for folder in [*on_path, *packaged, _cache() / "programs/bin"]:
        shared = _output(folder / "pg_config", "--sharedir", **unprivileged())
        if shared and Path(shared, "extension/vector.control").exists():
            return folder
    return None


def _find_pgbouncer():
    """Its path, and the environment that it needs."""
    if found := shutil.which("pgbouncer") or shutil.which("pgbouncer", path="/usr/sbin"):
        return found, dict(os.environ)
    root = _cache() / "pgbouncer"
    libraries = {str(library.parent) for library in root.rglob("lib*.so*")}
    environment = {**os.environ, "LD_LIBRARY_PATH": os.pathsep.join(libraries)}
    program = root / "usr/sbin/pgbouncer"
    return (program, environment) if _output(program, "--version", env=environment) else None


@cache
def postgres_folder():
    if found := _find_postgres():
        return found
    raise RuntimeError(POSTGRES_ADVICE)


def pgbouncer():
    if found := _find_pgbouncer():
        return found
    raise RuntimeError(PGBOUNCER_ADVICE)


def _install_postgres():
    for tool in filter(None, map(shutil.which, ["micromamba", "mamba", "conda"])):
        # Copies, since links would lead into a package cache that the server's user cannot read.
        copy = "--copy" if Path(tool).name == "conda" else "--always-copy"
        where = ["-p", CACHE / "programs", "-c", "conda-forge"]
        subprocess.run([tool, "create", "-y", "-q", copy, *where, "postgresql", "pgvector"])
        return


def _install_pgbouncer():
    """Unpacks the system's packages into the cache, which needs no privileges."""
    plan = _output("apt-get", "install", "--simulate", "--no-install-recommends", "pgbouncer")
    names = [line.split()[1] for line in plan.splitlines() if line.startswith("Inst ")]
    root = CACHE / "pgbouncer"
    root.mkdir(exist_ok=True)
    if names:
        _output("apt-get", "download", *names, cwd=root)
    for package in root.glob("*.deb"):
        _output("dpkg-deb", "--extract", package, root)
        package.unlink()


def install():
    os.umask(0o022)
    missing = []
    for name, find, fetch, advice in [
        ("Postgres", _find_postgres, _install_postgres, POSTGRES_ADVICE),
        ("PgBouncer", _find_pgbouncer, _install_pgbouncer, PGBOUNCER_ADVICE),
    ]:
        if not find():
            print(f"Installing {name} for the tests, under {CACHE}", flush=True)
            fetch()
            missing += [] if find() else [advice]
    return "\n".join(missing) or None


if __name__ == "__main__":
    sys.exit(install())
