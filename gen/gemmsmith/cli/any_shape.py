"""`tune --any-shape`."""

import json

from gemmsmith.artifact.library import read_library
from gemmsmith.library.request import Request
from gemmsmith.reports.library import library_json, library_progress, print_library
from gemmsmith.reports.page import write_report


def tune_library(request: Request, as_json: bool) -> None:
    from gemmsmith.library.search import tune  # Optuna is slow to import

    with library_progress() as watch:
        folder = tune(request, watch, write_report)
    if as_json:
        print(json.dumps(library_json(read_library(folder), folder)))
    else:
        print_library(read_library(folder), folder)
