"""Prints which imports from LangGraph fail, of those that the code in a folder makes."""

import json
import re
import sys
import warnings
from pathlib import Path

# Not `ast`, since some of that code is written for a newer Python.
FROM = re.compile(r"^\s*from (langgraph(?:\.\w+)*) import (\([^)]*\)|.*)", re.MULTILINE)
PLAIN = re.compile(r"^\s*(import langgraph(?:\.\w+)*)\b", re.MULTILINE)


def imports(folder):
    for file in folder.rglob("*.py"):
        if "langgraph" in (text := file.read_text(errors="replace")):
            text = re.sub("#.*", "", text)
            yield from PLAIN.findall(text)
            for module, names in FROM.findall(text):
                for name in re.findall(r"(\w+)(?: as \w+)?", names):
                    yield f"from {module} import {name}"


def fails(statement):
    try:
        exec(statement, {})
    except (ImportError, SyntaxError):
        return True
    return False


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    print(json.dumps({one: fails(one) for one in sorted(set(imports(Path(sys.argv[1]))))}))
