from pathlib import Path

from perdure._storage.tables import FORMAT
from tests.formats.threads import write

target = Path(__file__).with_name(f"format-{FORMAT}.db")
if target.exists():
    raise SystemExit(f"{target} exists, and a released format's database never changes.")
write(target)
Path(f"{target}-runs").unlink()
