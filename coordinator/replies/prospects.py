"""Whether a device can still be expected to reply to a round, and if not, why. Pure."""

from enum import Enum, auto

from coordinator.fleet.device import Device
from coordinator.rounds.progress import why_not
from coordinator.rounds.round import Round


class Prospect(Enum):
    NONE = auto()
    AWAITED = auto()
    ABSENT = auto()


def objection(live: Round, device: Device | None) -> str:
    """Why not even a reply that is ready would count."""
    if not device or device.enrolment.revoked or live.is_called_off(device):
        return why_not(live, device, 0)
    return "" if device.channels.target(live.channel) >= live.number else why_not(live, device, 0)


def prospect(live: Round, device: Device, stuck: str, now: float) -> tuple[Prospect, str]:
    """For one whose reply the root does not know of."""
    if (outcome := live.outcomes[device.id]).withdrawn:
        return Prospect.NONE, "it has deleted its reply, which was no longer wanted"
    if outcome.reply:
        return Prospect.ABSENT, "it has replied, but is offline or no longer has the reply"
    if not live.is_done(device):
        if why := why_not(live, device, now) or stuck:
            return Prospect.NONE, why
        return Prospect.AWAITED, "it does not have the model yet"
    if device.upgrade_advice:
        return Prospect.NONE, device.upgrade_advice
    return (Prospect.AWAITED, "it has not replied") if device.facts.online else (Prospect.ABSENT, device.absence)
