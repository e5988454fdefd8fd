"""Notices in-place edits of a value without encoding it again.

A value is unchanged if each container in it still holds the very same objects in the same
order. Checking that is a few passes in C, and is exact where `==` is not.
"""

from collections.abc import Callable, Collection
from itertools import chain
from operator import call, is_
from typing import Any


class Watch:
    __slots__ = (
        "attributes",
        "blind",
        "checks",
        "containers",
        "empties",
        "items",
        "names",
        "owners",
        "sized",
        "sizes",
    )

    def __init__(self) -> None:
        self.empties: list[Collection[Any]] = []
        self.containers: list[Collection[Any]] = []
        self.sized: list[Collection[Any]] = []
        self.sizes: list[int] = []
        self.items: list[Any] = []
        self.owners: list[Any] = []
        self.names: list[str] = []
        self.attributes: list[Any] = []
        self.checks: list[Callable[[], bool]] = []  # for the parts that have a watch of their own
        self.blind = False  # some part can change unseen, such as an array's buffer

    def container(self, container: Collection[Any]) -> None:
        if not container:
            self.empties.append(container)
            return
        self.size(container)
        self.containers.append(container)
        self.items += container

    def size(self, container: Collection[Any]) -> None:
        self.sized.append(container)
        self.sizes.append(len(container))

    def mapping(self, mapping: dict[Any, Any]) -> None:
        if not mapping:
            self.empties.append(mapping)
            return
        self.size(mapping)
        self.containers += (mapping, mapping.values())
        self.items += (*mapping, *mapping.values())

    def attribute(self, owner: Any, name: str) -> None:
        self.owners.append(owner)
        self.names.append(name)
        self.attributes.append(getattr(owner, name))

    def intact(self) -> bool:
        try:
            return (
                not self.blind
                and not any(self.empties)
                and list(map(len, self.sized)) == self.sizes
                and all(map(is_, chain.from_iterable(self.containers), self.items))
                and all(map(is_, map(getattr, self.owners, self.names), self.attributes))
                and all(map(call, self.checks))
            )
        except AttributeError:
            return False
