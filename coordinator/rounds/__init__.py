"""Rounds: from a file's snapshot to each device's signed place."""
