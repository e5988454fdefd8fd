"""Which facts a query is about: by its words, or by its meaning."""

from __future__ import annotations

import math
import re
import struct
import unicodedata
from base64 import b64decode, b64encode
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby

from perdure._memory.facts import Span, folded
from perdure._model.ports import IO
from perdure._storage.stores.items import PutOp
from perdure._storage.stores.vectors import Index, Vector, rank

_FILLER_WORDS = (
    "a about an and are at be did do does for from has have how i in is it me my of on or s the "
    "to was were what when where which who why with"
)
_FILLERS = frozenset(_FILLER_WORDS.split())
_ENDING = re.compile(r"(?<=[a-z]{3})(ing|ie[sd]|e[sd]|[ey]|(?<!s)s)$")
# Scripts that put no spaces between words: Thai, Japanese and Chinese.
_UNSPACED = re.compile("([\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff]+)")
# Korean joins these to the word before them: particles, the plural and forms of "to be".
_PARTICLE = re.compile(
    "(?<=.)(에게|한테|께서|에서|으로|부터|까지|처럼|보다|마다|밖에|조차|마저|만큼|하고|이랑|이나|이며|이고"
    "|입니다|이에요|예요|이었다|였다|이다|이야|[은는이가을를의에로와과도만랑나께들서써])$"
)
# Accents, and the optional vowel signs of Hebrew and Arabic.
_ACCENTS = re.compile("[\u0300-\u036f\u05b0-\u05c7\u064b-\u0652]")
_STROKED = str.maketrans({"ø": "o", "ł": "l", "đ": "d", "\u0131": "i", "æ": "ae", "œ": "oe"})


def by_keyword(query: str, spans: Sequence[Span]) -> list[Span]:
    """Those that share a word with the query. A word counts for more the rarer it is."""
    words = set(_words(query))
    wanted = set(_forms(words - _FILLERS or words))
    shared = [wanted.intersection(_forms(_words(_text(span)))) for span in spans]
    counts = Counter(word for some in shared for word in some)
    scores = [math.fsum(math.log(1 + len(spans) / counts[w]) for w in some) for some in shared]
    best = sorted(range(len(spans)), key=scores.__getitem__, reverse=True)
    return [spans[n] for n in best if shared[n]]


def _text(span: Span) -> str:
    return str(span.entries[0].fact)


def _words(text: str) -> Iterator[str]:
    # By category, since a regular expression's \w leaves out the vowel marks of Indic scripts.
    for in_word, run in groupby(folded(text), lambda c: unicodedata.category(c)[0] in "LMN"):
        for n, part in enumerate(_UNSPACED.split("".join(run)) if in_word else ()):
            if n % 2:
                yield from part
                yield from (part[at : at + 2] for at in range(len(part) - 1))
            elif part:
                yield part


def _forms(words: Iterable[str]) -> Iterator[str]:
    """Each word's stem, and what is left without its accents or particles.

    An exact spelling shares more of these, and so ranks higher.
    """
    for word in words:
        yield _ENDING.sub("", word)
        if not word.isascii():
            plain = _ACCENTS.sub("", unicodedata.normalize("NFD", word)).translate(_STROKED)
            word, longer = unicodedata.normalize("NFC", plain), None
            while word and word != longer:
                yield _ENDING.sub("", word)
                word, longer = _PARTICLE.sub("", word), word


async def by_meaning(io: IO, index: Index, query: str, spans: Sequence[Span]) -> list[Span]:
    """All of them, the nearest first. Those stored without a fitting vector are embedded now."""
    point = await index.of_query(io, query)
    vectors = {n: _unpacked(span.entries[0].vector) for n, span in enumerate(spans)}
    lacking = [n for n, vector in vectors.items() if len(vector) != len(point)]
    made = await embedded(io, index, [_text(spans[n]) for n in lacking])
    vectors.update(zip(lacking, made, strict=True))
    return [spans[n] for n, _ in rank(point, index.metric, vectors.items())]


async def embedded(io: IO, index: Index, texts: Sequence[str]) -> list[Vector]:
    items = [PutOp((), "", {"text": text}, ["text"]) for text in texts]
    return [vector for (vector,) in await index.of_items(io, items)]


def packed(vector: Vector) -> str:
    """As text, which any store can hold."""
    return b64encode(struct.pack(f"<{len(vector)}f", *vector)).decode()


def _unpacked(text: str | None) -> Vector:
    data = b64decode(text or "")
    return struct.unpack(f"<{len(data) // 4}f", data)
