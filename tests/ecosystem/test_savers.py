"""Savers from other packages."""

from tests.ecosystem.running import on_both


def test_the_saver_for_redis_keeps_threads_as_on_langgraph():
    theirs, ours = on_both("on_redis.py")
    assert ours == theirs
    assert ours.pop("history") == list(range(210, -2, -1))
    assert [seen[-1] for seen in ours.values()] == [True] * 5
