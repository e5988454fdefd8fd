"""Reserved names. Their spellings show in results, so they match LangGraph's."""

from enum import Enum
from typing import Final

START: Final = "__start__"
"""Where a run begins. An edge from it names a first node."""
END: Final = "__end__"
"""Where a branch stops. An edge to it, or a router that returns it, runs nothing more."""
INTERRUPT: Final = "__interrupt__"
"""The key of a paused run's questions, in its result and in its stream."""
OVERWRITE: Final = "__overwrite__"
ROOT: Final = "__root__"  # the one key of a state that has no fields
PREVIOUS: Final = "__previous__"  # what an entrypoint keeps for its next call
RETURN: Final = "__return__"  # the write that holds a child task's return value
TASKS: Final = "__pregel_tasks"
"""The channel in which a saver sees the Sends of the next step."""
PULL: Final = "__pregel_pull"  # a task started by an edge
PUSH: Final = "__pregel_push"  # a task started by a Send or a call

VERSION: Final = "graph_version"  # in a checkpoint's metadata
MODELS: Final = "models"  # likewise

APPROVAL_PREFIX: Final = "approval-"  # of the id of a thread on which an agent's call waits

ANONYMOUS: Final = "<anonymous>"
"""The user of every call to an agent or a workflow that names none."""

TAG_HIDDEN: Final = "langsmith:hidden"
"""The tag of a run that streams and tracers should not show."""
TAG_NOSTREAM: Final = "nostream"
"""The tag that keeps a model's tokens out of the stream mode `messages`."""

CONF: Final = "configurable"
"""The key of a config under which `thread_id` and your own settings go."""
CONFIG_KEY_CHECKPOINTER: Final = "__pregel_checkpointer"
"""The key in `config["configurable"]` of a saver that the call uses in place of the graph's."""
CONFIG_KEY_READ: Final = "__pregel_read"
CONFIG_KEY_RUNTIME: Final = "__pregel_runtime"
CONFIG_KEY_SEND: Final = "__pregel_send"
CONFIG_KEY_TASK_ID: Final = "__pregel_task_id"
CONFIG_KEY_SCOPE: Final = "__pregel_scope"

DEFAULT_RECURSION_LIMIT: Final = 10007


class Missing(Enum):
    """The absence of a value, where None is a value."""

    MISSING = "missing"

    def __repr__(self) -> str:
        return "MISSING"


MISSING: Final = Missing.MISSING
IDENTITY = "identity"  # in the stored settings of a thread whose graph has no name

SCALARS: Final = frozenset({str, int, float, bool, bytes, type(None)})  # types that no edit reaches
