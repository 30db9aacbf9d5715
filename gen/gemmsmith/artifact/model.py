"""How a problem file's Model is called, so that ModelNew can be called alike."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Model:
    file: str  # the problem file's name, without folders
