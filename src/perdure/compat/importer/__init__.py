"""Brings threads here from a LangGraph database, or from a file that `perdure export` wrote.

sources --> threads (with positions, steps, questions) --+--> transfer --> a saver
archive ------------------------------------------------+
"""

from perdure.compat.importer.archive import export_thread
from perdure.compat.importer.transfer import ImportReport, import_archive, import_database

__all__ = ["ImportReport", "export_thread", "import_archive", "import_database"]
