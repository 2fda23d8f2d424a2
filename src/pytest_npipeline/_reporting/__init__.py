"""What a session prints and writes."""
