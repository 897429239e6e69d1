"""A round's file: its chunks, their coding, and the disk."""
