"""Carries out `average` and `collect`, on the service's loop."""
