"""Follows source items to their fates. No other package makes or releases a ticket."""
