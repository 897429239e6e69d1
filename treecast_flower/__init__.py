"""Carries Flower's large arrays by treecast, down and up, and leaves the rest to Flower. Only this imports flwr."""

from treecast_flower.grid import TreecastGrid
from treecast_flower.mod import treecast_mod

__all__ = ["TreecastGrid", "treecast_mod"]
