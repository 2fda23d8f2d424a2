"""Takes items through item nodes: the call, its options, and the loop over a line of them."""
