import os
import sys

if sys.path[0] == os.getcwd():  # noqa: PTH109 (even pathlib is not imported yet)
    sys.path.append(sys.path.pop(0))  # a statistics.py here is the user's, and not the module that we import

from gemmsmith.cli import main

main()
