"""Changes to the coordinator's folder, which work whether or not `serve` runs."""
