"""`export`."""


def export() -> None: ...
