"""Python imports this as it starts a program of `gemmsmith record` or `gemmsmith run`, and each of its children.

A child may be another installation of Python, of any version, so this file keeps to what they all understand.
"""

import os
import sys

if __name__ == "sitecustomize":
    pid, _, prefix = os.environ.get("GEMMSMITH_PYTHON", "").partition(":")
    startup = __import__("gemmsmith_startup") if prefix == sys.prefix else None
    here = __file__.rpartition(os.sep)[0]
    sys.path[:] = [folder for folder in sys.path if folder != here]
    sys.path_importer_cache.pop(here, None)
    if startup:
        del sys.modules[startup.__name__]
        startup.start(is_main=pid == str(os.getpid()))
    # The sitecustomize that this file hides takes its place. If there is none, Python ignores the ImportError.
    this = sys.modules.pop(__name__)
    __import__(__name__)
