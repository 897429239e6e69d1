"""What a device keeps on disk: its models and its state."""
