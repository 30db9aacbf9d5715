"""From a user's function or Model to the problems that it poses.

graph_pass.py is the pass: it finds the products of an FX graph, their chains, and its attention. functions.py and
problem_file.py call it, by assembly.py, on what Dynamo has traced (capture.py, watching.py), and write the result as
Python (writing.py). What Dynamo guards becomes checks in that source (assumptions.py). backend/ calls it on the
graphs of torch.compile.
"""
