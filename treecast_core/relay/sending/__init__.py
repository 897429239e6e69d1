"""A parent's side. `streams` and `scheduler` decide, `upload` acts, and `loader` reads from the disk."""
