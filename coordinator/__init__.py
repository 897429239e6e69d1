"""The server's side of treecast. Programs publish models through `Coordinator`."""

from coordinator.api import Coordinator, Delivery, Mean, Progress, Replies, ReplyProgress, Result
from treecast_core import TreecastError, UsageError

__all__ = [
    "Coordinator",
    "Delivery",
    "Mean",
    "Progress",
    "Replies",
    "ReplyProgress",
    "Result",
    "TreecastError",
    "UsageError",
]
