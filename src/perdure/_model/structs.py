"""The base of what the engine makes for each step. A Struct is filled in C, and so quickly."""

from msgspec import Struct


class Working(Struct, eq=False):
    """No value but a thing at work: it equals only itself, and prints none of what it holds."""

    def __repr__(self) -> str:
        return f"<{type(self).__name__}>"

    def __rich_repr__(self) -> list[tuple[str, object]]:
        return []
