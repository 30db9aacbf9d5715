"""From a user's function or Model to the problems that it poses.

problem_file.py reads a Model that is one product or layer, by forward.py. programs.py reads any other: runs.py and
recording.py list its calls, fusion.py groups them into kernels, and assembly.py writes the rest back as Python.
Both read a constructor by weights.py, and spell it by constructor.py.
"""
