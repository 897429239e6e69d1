"""Finds out why a device is not getting models. It does not disturb a running agent."""
