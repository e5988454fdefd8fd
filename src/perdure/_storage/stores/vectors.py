"""Embeds texts, and scores vectors against a query."""

from __future__ import annotations

import math
import operator
from array import array
from collections.abc import Hashable, Iterable, Mapping, Sequence
from importlib import import_module
from typing import Any, TypeVar

from perdure._io.sync import on_a_new_loop
from perdure._model.pages import pages
from perdure._model.ports import IO, either
from perdure._plan.actions import is_async
from perdure._storage.stores.items import PutOp
from perdure._storage.stores.paths import get_text_at_path

K = TypeVar("K", bound=Hashable)
Vector = Sequence[float]

_METRICS = ("cosine", "l2", "inner_product")
_AT_ONCE = 1024  # vectors


class EmbeddingsLambda:
    """LangChain's embeddings interface over one function. Either kind serves either caller."""

    def __init__(self, func: Any) -> None:
        self.func = func

    def embed_documents(self, texts: list[str]) -> Any:
        """Returns one vector for each text, from the wrapped function."""
        return on_a_new_loop(self.func(texts)) if is_async(self.func) else self.func(texts)

    async def aembed_documents(self, texts: list[str]) -> Any:
        """Returns one vector for each text, from the wrapped function.

        The async form of `embed_documents`.
        """
        import asyncio

        return await (
            self.func(texts) if is_async(self.func) else asyncio.to_thread(self.func, texts)
        )

    def embed_query(self, text: str) -> Any:
        """Returns the vector of one text."""
        return self.embed_documents([text])[0]

    async def aembed_query(self, text: str) -> Any:
        """Returns the vector of one text. The async form of `embed_query`."""
        return (await self.aembed_documents([text]))[0]


def ensure_embeddings(embed: Any) -> Any:
    """An embeddings object, from one, from a function of a list of texts, or "provider:model"."""
    if hasattr(embed, "embed_documents"):
        return embed
    if callable(embed):
        return EmbeddingsLambda(embed)
    if not isinstance(embed, str):
        raise ValueError(
            "An index needs `embed`: an Embeddings object, a function of a list of texts, or "
            f'"provider:model". Got {embed!r:.100}.'
        )
    try:
        models = import_module("langchain.embeddings")
    except ImportError as error:
        raise ValueError(
            f"To load {embed!r} by name, run `pip install langchain` and install the provider's "
            "package. Or pass an Embeddings object or a function."
        ) from error
    return models.init_embeddings(embed)


class Index:
    def __init__(self, config: Mapping[str, Any]) -> None:
        self.embeddings = ensure_embeddings(config.get("embed"))
        self.fields = config.get("fields") or config.get("text_fields") or ["$"]
        self.metric: str = config.get("distance_type", "cosine")
        if self.metric not in _METRICS:
            raise ValueError(f"Unknown distance_type {self.metric!r}. Use one of {_METRICS}.")

    async def of_query(self, io: IO, query: str) -> Vector:
        model = self.embeddings
        return _checked(await either(io, model.embed_query, lambda q: model.aembed_query(q), query))

    async def of_items(self, io: IO, puts: Sequence[PutOp]) -> list[list[Vector]]:
        """The vectors of each item, from one call to the model, which sees each text once."""
        wanted, model = [self._texts(put) for put in puts], self.embeddings
        texts = list(dict.fromkeys(text for some in wanted for text in some))
        if not texts:
            return [[] for _ in puts]
        made = await either(io, model.embed_documents, lambda t: model.aembed_documents(t), texts)
        if len(made) != len(texts):
            raise ValueError(
                f"`embed` returned {len(made)} results for {len(texts)} texts. "
                "It must take a list of texts, and return a list with a vector for each."
            )
        vectors = dict(zip(texts, map(_checked, made), strict=True))
        return [[vectors[text] for text in some] for some in wanted]

    def _texts(self, put: PutOp) -> list[str]:
        if put.value is None or put.index is False:
            return []
        fields = put.index if isinstance(put.index, list | tuple | str) else self.fields
        paths = [fields] if isinstance(fields, str) else fields
        return [text for path in paths for text in get_text_at_path(put.value, path)]


def _checked(vector: Any) -> Vector:
    try:
        numbers = array("d", vector)
    except TypeError:
        numbers = array("d")
    if not numbers or not all(map(math.isfinite, array("f", numbers))):
        raise ValueError(f"`embed` must return vectors of finite numbers, not {vector!r:.100}.")
    return numbers


def rank(query: Vector, metric: str, vectors: Iterable[tuple[K, Vector]]) -> list[tuple[K, float]]:
    """Each owner with the score of its best vector, the highest first."""
    best: dict[K, float] = {}
    for some in pages(vectors, _AT_ONCE):
        owners, rows = zip(*some, strict=True)
        if sizes := set(map(len, rows)) - {len(query)}:
            raise other_dimensions(len(query), sizes.pop())
        for owner, score in zip(owners, _scores(query, metric, rows), strict=True):
            best[owner] = max(score, best.get(owner, score))
    return sorted(best.items(), key=operator.itemgetter(1), reverse=True)


def other_dimensions(query: int, stored: int) -> ValueError:
    return ValueError(
        f"The query has {query} dimensions, and a stored item has {stored}. "
        "Search with the model that embedded the items, or put them again."
    )


def _scores(query: Vector, metric: str, rows: Sequence[Vector]) -> Iterable[float]:
    try:
        numpy = import_module("numpy")
    except ImportError:
        if metric == "l2":
            return [-math.dist(query, row) for row in rows]
        dots = [sum(map(operator.mul, query, row)) for row in rows]
        lengths = [math.hypot(*row) for row in rows]
    else:
        matrix, point = numpy.array(rows, dtype=float), numpy.array(query)
        if metric == "l2":
            return map(float, -numpy.linalg.norm(matrix - point, axis=1))
        dots, lengths = (matrix @ point).tolist(), numpy.linalg.norm(matrix, axis=1).tolist()
    if metric == "inner_product":
        return dots
    own = math.hypot(*query)
    return [dot / (own * n) if own * n else 0.0 for dot, n in zip(dots, lengths, strict=True)]
