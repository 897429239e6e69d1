"""Frames on authenticated links, and what each link delivers."""
