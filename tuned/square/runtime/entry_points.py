"""How every kernel is called, whatever it computes."""

import ctypes

ALIGNMENT_BYTES = 16  # of every address in a call to a GPU
# A failed launch says this if it has begun to write over an input, so that nobody can do the call again.
OVERWRITTEN = "an input is partly overwritten"


class EntryPoints:
    """The two functions of a compiled source. Each takes a pointer to its operator's call structure."""

    def __init__(self, path: object) -> None:
        self.functions = ctypes.CDLL(str(path))
        self.launch, self.workspace_bytes = self.functions.gemmsmith_launch, self.functions.gemmsmith_workspace_bytes
        self.launch.restype, self.workspace_bytes.restype = ctypes.c_char_p, ctypes.c_int64  # null, or why it failed
        self.launch.argtypes = [ctypes.c_void_p]
