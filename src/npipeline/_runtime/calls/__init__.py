"""These modules call item nodes: the call itself, its options, and the loop over a line of nodes."""
