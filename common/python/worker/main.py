"""Starts the worker. Any Python can parse this file, so an old one gets a clear error."""

import os
import sys

if __name__ == "__main__":
    version = sys.version_info[:2]
    if version < (3, 8):
        sys.exit("it is Python " + ".".join(map(str, version)))

    # PYTHONDONTWRITEBYTECODE would make each worker compile its own source and the tree's again.
    sys.dont_write_bytecode = False
    # With PYTHONSAFEPATH, Python does not add this directory.
    sys.path.insert(0, os.path.dirname(__file__))

    from brine_worker import server

    server.main()
