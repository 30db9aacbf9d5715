"""Grouped products, as torch._grouped_mm computes them."""
