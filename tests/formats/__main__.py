"""Stores the newest format's files. `--replace` is for a format that is not released yet."""

import json
import re
import subprocess
import sys
from pathlib import Path

from perdure._storage.schema import FORMAT
from perdure.checkpoint import connect
from perdure.compat.importer import export_thread
from tests.formats.threads import SCHEMA, write
from tests.support.postgres import Server
from tests.support.postgres_programs import postgres_folder

database, dump, export = (
    Path(__file__).with_name(f"format-{FORMAT}.{ending}") for ending in ("db", "sql", "json")
)
if database.exists() and sys.argv[1:] != ["--replace"]:
    raise SystemExit(f"{database} exists, and a released format never changes. See --replace.")

database.unlink(missing_ok=True)
write(database)
with connect(database) as saver:
    export.write_text(json.dumps(export_thread(saver, "nested")) + "\n")
Path(f"{database}-runs").unlink()

with Server() as server:
    write(f"{server.url}?schema={SCHEMA}")
    command = [postgres_folder() / "pg_dump", "--inserts", "--no-owner", "-n", SCHEMA, server.url]
    text = subprocess.check_output(command, text=True)
# Without comments, psql's commands, and settings that an older server lacks.
dump.write_text(re.sub(r"(?m)^(--.*|\\.*|SET .*|SELECT pg_catalog.set_config.*|)\n", "", text))
