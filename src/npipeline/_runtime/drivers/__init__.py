"""What runs at the head of a stage: it reads a source or a channel, and feeds the line after it."""
