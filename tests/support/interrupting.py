"""Raises an exception where a signal handler could."""

import os
import sys

import perdure

STRIDE = int(os.environ.get("PERDURE_STRIDE", 0))  # 1 tries every moment
OURS = os.path.dirname(perdure.__file__)
# There a handler that raises as a `with` begins skips its `__exit__`: CPython's gh-148874.
UNSAFE_WITH = sys.version_info >= (3, 14)


def interrupted_at(nth, call, error, only_ours=False):
    """Raise `error` at the nth place where Python runs handlers: as a function is entered, or
    as a call into C returns. False if the call had fewer."""
    left = [nth]

    def tick(frame, event, function):
        if UNSAFE_WITH and event == "c_return" and function.__name__ == "__enter__":
            return
        entered = event == "call" and frame.f_lineno == frame.f_code.co_firstlineno
        if (entered or event == "c_return") and (OURS in frame.f_code.co_filename or not only_ours):
            left[0] -= 1
            if not left[0]:
                raise error

    try:
        sys.setprofile(tick)
        call()
    except BaseException:
        if left[0] > 0:
            raise
    finally:
        sys.setprofile(None)
    return left[0] <= 0
