"""Float32 attention: what F.scaled_dot_product_attention computes, forward and backward."""
