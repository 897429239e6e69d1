"""The control protocol: names, messages, signatures and the broker connection."""
