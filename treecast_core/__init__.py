"""What the coordinator and the agent share. Only the errors are public."""

from treecast_core.errors import TreecastError, UsageError

__version__ = "0.6.0"
__all__ = ["TreecastError", "UsageError"]
