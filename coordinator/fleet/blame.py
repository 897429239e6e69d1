"""Who has accused whom of being a bad parent, and how far that is believed. Pure."""

from collections import Counter

from coordinator.fleet.device import Device
from coordinator.fleet.fleet import Fleet
from coordinator.planning.model import same_site
from treecast_core.protocol.messages import Kind

BLAMING = (Kind.BAD_CHUNK, Kind.BAD_FRAME, Kind.PARENT_UNREACHABLE, Kind.PARENT_LOST, Kind.PARENT_STALLED)
MAX_COMPLAINTS = 6  # Either no parent suits a device with this many, or it is slandering. The root then feeds it.


class Blame:
    """The accusations that count in one round, added up."""

    def __init__(self, fleet: Fleet, present: list[Device], round_number: int, now: float) -> None:
        charges = [
            (accused, fleet.devices[accuser], accusation.kind is Kind.PARENT_UNREACHABLE)
            for accused in present
            if accused.accusers
            for accuser, accusation in accused.accusations(round_number, now).items()
            if accuser in fleet.devices
        ]
        self.edges = {(accused.id, accuser.id) for accused, accuser, _ in charges}
        self.complaints = Counter(accuser.id for _, accuser, _ in charges)
        # One that cannot dial its neighbours is not on their LAN after all.
        self.cut_off = Counter(accuser.id for accused, accuser, dial in charges if dial and same_site(accuser, accused))
        credible = [
            (accused.id, dial) for accused, accuser, dial in charges if self.complaints[accuser.id] < MAX_COMPLAINTS
        ]
        self.failed_dials = Counter(name for name, dial in credible if dial)
        self.failures = Counter(name for name, dial in credible if not dial)
