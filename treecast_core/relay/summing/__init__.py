"""The way up, as far as it is the same on the root and on a device."""
