"""Python runs this as it starts, when `perdure python` has put this folder on PYTHONPATH."""

import os
import sys
from importlib import import_module
from importlib.util import find_spec

_here = os.path.dirname(__file__)
sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != _here]

# The program may start another environment's Python, which inherits PYTHONPATH.
if find_spec("perdure") is not None:
    import_module("perdure.compat").install()

# Hand over to the `sitecustomize` that this one hid, if there is one.
_this = sys.modules.pop(__name__)
if find_spec(__name__) is None:
    sys.modules[__name__] = _this
else:
    import_module(__name__)
