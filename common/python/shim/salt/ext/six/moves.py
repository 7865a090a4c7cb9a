"""What `six.moves` names on Python 3."""

import importlib
import sys
from builtins import filter, input, map, range, zip  # noqa: F401, UP029
from functools import reduce  # noqa: F401
from io import StringIO
from itertools import zip_longest  # noqa: F401
from shlex import quote

cStringIO, shlex_quote, xrange = StringIO, quote, range

_MODULES = {
    "builtins": "builtins",
    "configparser": "configparser",
    "http_client": "http.client",
    "queue": "queue",
    "urllib": "urllib",
    "urllib.error": "urllib.error",
    "urllib.parse": "urllib.parse",
    "urllib.request": "urllib.request",
}

for _old, _new in _MODULES.items():
    sys.modules[f"{__name__}.{_old}"] = globals()[_old] = importlib.import_module(_new)
