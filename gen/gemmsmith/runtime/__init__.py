"""The code that runs inside a generated module.

These files are copied into every tuned folder, so they import only torch, the standard library and each other.
An export pastes them into one scope (see codegen/paste.py), so their top-level names must not collide. It takes
inline.py in place of cache.py, only what it uses of toolchain.py, and nothing of the native path; what it takes may
hold no exception handling, no threads and no torch API newer than 2.7. An operator's writer lists the parts that it
needs.
"""
