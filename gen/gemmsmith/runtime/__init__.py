"""The code that runs inside a generated module.

These files are pasted into every tuned folder (see codegen/paste.py), so they import only torch, the standard
library and each other, and their top-level names must not collide. All but toolchain.py and cache.py also go into
exported files, which may use no exception handling, no threads and no torch API newer than 2.7.
"""
