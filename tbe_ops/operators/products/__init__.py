"""The activations of a feed-forward block, and the product after them."""
