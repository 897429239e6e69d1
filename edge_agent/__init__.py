"""The device's side of treecast. Programs on a device read their models through `Models`."""

from edge_agent.storage.models import Model, Models, ModelTimeout
from treecast_core import TreecastError

__all__ = ["Model", "ModelTimeout", "Models", "TreecastError"]
