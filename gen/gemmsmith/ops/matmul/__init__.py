"""Matrix products, with the bias and the elementwise work that follow them."""
