"""torch.compile(model, backend="gemmsmith"): Inductor, with our kernels in its forward and backward graphs.

entry.py is what torch calls, and inductor_pass.py what Inductor then runs on each graph. A product with a chain
(search.py, gains.py) becomes a call of one operator of ours (fused.py, splicing.py). Any other call that `use` would
serve becomes a call of that operator's mirror (mirrors.py). service.py carries both out, by the hook of `use`.

Before that, entry.py has some calls restated as products (patches.py, experts.py, encoder.py), and joint_pass.py drops
attention's needless masks (masks.py). sharing.py and joining.py save copies between neighbouring calls.
"""
