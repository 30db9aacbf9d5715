"""Why a candidate cannot win."""

import re
from pathlib import Path

from gemmsmith.artifact.measurement import Accuracy


class Rejection(Exception):
    """`cause` is one of the words in Trial.cause. The detail names no folder, since trial logs get committed."""

    def __init__(self, cause: str, detail: str) -> None:
        if len(Path.home().parts) > 1:
            detail = detail.replace(f"{Path.home()}/", "/home/")
        self.cause, self.detail = cause, re.sub(r"(?<![\w./])/(?:[^/\n:'\"]+/)+", "", detail).strip()[:600]
        super().__init__(self.cause, self.detail)

    def __str__(self) -> str:
        return f"{self.cause}: {self.detail}"


def cause_of(error: Exception) -> str:
    return "launch" if "could not be launched" in str(error) else "crash"


def kept(accuracy: Accuracy) -> Accuracy:
    """Raises Rejection if the contract was broken."""
    if accuracy.failures:
        raise Rejection("wrong", str(accuracy.failures[0]))
    return accuracy
