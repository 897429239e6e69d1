"""A device's replies: from the trainer, over the disk, to the coordinator."""
