"""The shapes that kernels of attention for any shape are compared on."""
