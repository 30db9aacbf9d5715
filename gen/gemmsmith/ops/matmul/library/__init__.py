"""The shapes that kernels for any shape are compared on."""
