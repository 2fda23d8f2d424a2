"""Prints and writes a session's reports: the terminal summary, recovery coverage and the HTML page."""
