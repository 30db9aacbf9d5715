"""The code that runs inside a generated module.

These files are pasted into every tuned folder (see codegen/paste.py), so they import only torch, the standard
library and each other, and their top-level names must not collide. Exported files take inline.py in place of
cache.py, and only what they use of toolchain.py; they may hold no exception handling, no threads and no torch API
newer than 2.7. The templates in templates/module list the parts that each kind of module gets.
"""
