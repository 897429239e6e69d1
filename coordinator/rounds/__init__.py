"""Rounds, from a file's snapshot to each device's place. Only `snapshots` does any I/O."""
