"""Checkpoint ids, which sort by time, and ids derived from them."""

from __future__ import annotations

from datetime import UTC, datetime, timedelta

_GREGORIAN = datetime(1582, 10, 15, tzinfo=UTC)
_TICKS_BEFORE_1970 = 0x01B21DD213814000  # a UUID counts time in steps of 100 ns since 1582


def ticks_at(unix_ns: int) -> int:
    return unix_ns // 100 + _TICKS_BEFORE_1970


def checkpoint_id(ticks: int, tail: str) -> str:
    """A UUIDv6. `tail` is its last two groups, from `id_tail`."""
    time = ticks.to_bytes(8).hex()
    return f"{time[1:9]}-{time[9:13]}-6{time[13:]}-{tail}"


def id_tail(random_bits: int) -> str:
    digits = f"{random_bits % 2**62 | 2**63:016x}"
    return f"{digits[:4]}-{digits[4:]}"


def ticks_of(checkpoint: str) -> int:
    """The time in a checkpoint id; 0 for an id that is no UUIDv6."""
    try:
        time = checkpoint[:8] + checkpoint[9:13] + checkpoint[15:18]
        return int(time, 16) if checkpoint[13:15] == "-6" else 0
    except ValueError:
        return 0


def created_at(checkpoint: str) -> str:
    moment = _GREGORIAN + timedelta(microseconds=ticks_of(checkpoint) // 10)
    return moment.isoformat(timespec="microseconds")


def digest(text: str) -> str:
    """32 hex digits that stand for `text`. Stored threads depend on this function."""
    from hashlib import blake2b

    return blake2b(text.encode("utf-8", "surrogatepass"), digest_size=16).hexdigest()


def derived_id(text: str) -> str:
    """`digest`, spelt as a UUID."""
    d = digest(text)
    return f"{d[:8]}-{d[8:12]}-{d[12:16]}-{d[16:20]}-{d[20:]}"


def task_id(checkpoint: str, key: str) -> str:
    return derived_id(f"{checkpoint}/{key}")


def effect_key_of(thread_id: str, task: str) -> str:
    return derived_id(f"{task}/{thread_id}")


def is_interrupt_id(text: object) -> bool:
    return isinstance(text, str) and len(text) == 32 and not text.strip("0123456789abcdef")


def checked_key(key: object) -> str:
    """One by which a caller tells a repeat from something new."""
    if not isinstance(key, str) or not key:
        raise ValueError(f"key must be text that is not empty, not {key!r:.100}.")
    return key
