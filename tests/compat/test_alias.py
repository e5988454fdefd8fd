"""`perdure.compat.install()`. It lasts for the process, so each test has its own."""

import subprocess
import sys
import textwrap

INSTALL = "import perdure.compat; perdure.compat.install()\n"


def python(code, cwd=None):
    command = [sys.executable, "-c", code]
    return subprocess.run(command, cwd=cwd, capture_output=True, text=True, check=False)


def aliased(code, before="", cwd=None):
    done = python(textwrap.dedent(before) + INSTALL + textwrap.dedent(code), cwd)
    assert done.returncode == 0, done.stderr
    return done.stdout.splitlines()


def test_every_spelling_of_an_import_gives_the_same_classes():
    lines = aliased("""
        perdure.compat.install()
        import sys, perdure.graph, perdure.types
        import langgraph.graph.state
        from langgraph import types
        from langgraph.graph.state import *
        from langgraph.version import __version__
        print(langgraph.graph.state.StateGraph is StateGraph is perdure.graph.StateGraph)
        print(types is sys.modules["langgraph.types"], types.Send is perdure.types.Send)
        print("Command" in dir(types), perdure.types.__name__, __version__)
        print("langchain_core" in sys.modules)
    """)
    assert lines == ["True", "True True", "True perdure.types 1.3.6", "False"]


def test_it_works_where_langgraph_is_not_installed():
    hide = """
        import importlib.util, sys, perdure.graph, perdure.checkpoint.memory
        sys.path[:] = [entry for entry in sys.path if "site-packages" not in entry]
        print(importlib.util.find_spec("langgraph"))
    """
    code = "from langgraph.checkpoint.memory import InMemorySaver as S; print(S.__module__[:7])"
    assert aliased(code, before=hide) == ["None", "perdure"]


def test_it_refuses_once_the_real_one_is_imported():
    done = python("import langgraph.version\n" + INSTALL)
    assert "RuntimeError: LangGraph is already imported (langgraph.version)" in done.stderr


def test_a_mere_check_for_langgraph_does_not_count_as_an_import():
    check = "import importlib.util; importlib.util.find_spec('langgraph.graph')\n"
    code = "from langgraph.types import Send; print(Send.__module__[:7])"
    assert aliased(code, before=check) == ["perdure"]


def test_savers_and_stores_of_other_packages_fall_through(tmp_path):
    for kind, base in (("checkpoint", "BaseCheckpointSaver"), ("store", "BaseStore")):
        package = tmp_path / "langgraph" / kind / "acme"
        package.mkdir(parents=True)
        (package / "__init__.py").write_text(f"from langgraph.{kind}.acme._own import Base")
        (package / "_own.py").write_text(f"from langgraph.{kind}.base import {base} as Base")
    code = """
        import perdure.checkpoint.base, perdure.store.base
        from langgraph.checkpoint import acme
        from langgraph.store.acme import Base
        print(acme.Base is perdure.checkpoint.base.BaseCheckpointSaver)
        print(Base is perdure.store.base.BaseStore, hasattr(perdure.checkpoint, "acme"))
    """
    assert aliased(code, cwd=tmp_path) == ["True", "True False"]


def test_what_perdure_lacks_is_an_error_and_never_the_real_thing():
    lines = aliased("""
        for line in (
            "import langgraph.pregel._loop",
            "import langgraph._api",
            "import langgraph.checkpoint.nowhere",
            "from langgraph.types import Nothing",
            "from langgraph.stream import StreamTransformer; StreamTransformer()",
        ):
            try:
                exec(line)
            except (ImportError, NotImplementedError) as error:
                print(error)
    """)
    expected = ["private to", "private to", "No module", "perdure/types", "version 3"]
    assert [part in line for part, line in zip(expected, lines, strict=True)] == [True] * 5


def test_a_module_also_has_the_names_that_langgraphs_imports_for_itself():
    lines = aliased("""
        import perdure.checkpoint.base, perdure.types
        from langgraph.channels.binop import Overwrite, _get_overwrite
        from langgraph.checkpoint.base import RunnableConfig, uuid6
        from langgraph.checkpoint.serde.types import ChannelProtocol
        from langgraph.prebuilt import interrupt
        from langgraph.runtime import CONFIG_KEY_RUNTIME
        ChannelProtocol[int, int, int]
        print(CONFIG_KEY_RUNTIME, uuid6().version, RunnableConfig.__module__, interrupt.__name__)
        print(_get_overwrite(Overwrite(None)), _get_overwrite(1))
        print(Overwrite is perdure.types.Overwrite, hasattr(perdure.checkpoint.base, "V"))
    """)
    assert lines == [
        "__pregel_runtime 6 langchain_core.runnables.config langgraph.prebuilt.interrupt",
        "(True, None) (False, None)",
        "True False",
    ]


def test_added_names_all_resolve_and_hide_none_of_perdures():
    lines = aliased("""
        from importlib import import_module
        from perdure.compat._names import ADDED
        for module, names in ADDED.items():
            alias = import_module(module)
            for name in names:
                if getattr(alias._perdure, name, getattr(alias, name)) is not getattr(alias, name):
                    print(name)
        from langgraph.utils.config import ensure_config, patch_configurable
        print(patch_configurable(ensure_config({"user": 1}), {"more": 2})["configurable"])
    """)
    assert lines == ["__version__", "{'user': 1, 'more': 2}"]


def test_a_runnable_finds_its_config_and_runtime_before_any_graph_has_run():
    program = """
        from langchain_core.runnables import RunnableLambda
        from langgraph.config import get_config, get_store
        from langgraph.runtime import CONFIG_KEY_RUNTIME, Runtime

        config = {"tags": ["mine"], "configurable": {CONFIG_KEY_RUNTIME: Runtime(store="kept")}}
        print(*RunnableLambda(lambda _: [*get_config()["tags"], get_store()]).invoke(1, config))
    """
    assert aliased(program) == ["mine kept"]
