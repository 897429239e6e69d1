"""Flower adapter."""
