"""What is to be computed: a problem as the user names it, and the kernels that it takes."""
