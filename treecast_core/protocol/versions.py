"""What to tell users when the two ends speak different versions of the protocol."""

ANOTHER_FORMAT = 1 << 32  # The protocol of a peer whose messages we cannot read at all. It must be a later release.


def upgrade_advice(*, device: int, coordinator: int) -> str:
    """Nothing, if they agree."""
    if device < coordinator:
        return "the device needs an upgrade: its treecast is older than the coordinator's; it keeps its models"
    if device > coordinator:
        return "the coordinator needs an upgrade: its treecast is older than this device's"
    return ""
