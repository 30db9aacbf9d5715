"""`report` and `reproduce`."""


def report() -> None: ...


def reproduce() -> None: ...
