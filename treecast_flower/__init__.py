"""Sends Flower's global model by treecast, and leaves everything else to Flower. Only this package imports flwr."""

from treecast_flower.grid import TreecastGrid
from treecast_flower.mod import treecast_mod

__all__ = ["TreecastGrid", "treecast_mod"]
