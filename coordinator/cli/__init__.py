"""`treecast`. Each command imports what it needs, so that `publish` and `status` start fast."""

import click

from coordinator.cli import fleet, inspect, publish, replies, setup
from treecast_core.system.cli import Commands


@click.group(cls=Commands)
@click.version_option(package_name="treecast")
def main() -> None:
    """Send a model to a fleet of devices, and bring the mean of their updates back. Try `treecast demo`."""


for module in (setup, fleet, publish, replies, inspect):
    for command in module.commands.commands.values():
        main.add_command(command)
