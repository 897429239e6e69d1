"""What the coordinator and the agent share. Only the errors are public."""

from treecast_core.errors import TreecastError, UsageError

__all__ = ["TreecastError", "UsageError"]
