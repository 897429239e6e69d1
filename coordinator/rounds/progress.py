"""A round as `publish` shows it: who has the file, and why the others do not. Pure."""

from collections.abc import Mapping

from coordinator.control import RoundProgress
from coordinator.fleet.device import Device
from coordinator.rounds.round import Round


def why_stuck(live: Round, snapshot_problem: str, now: float) -> str:
    """Without the coordinator's copy, a round still goes on from a member that holds the file and can be dialled."""
    if not snapshot_problem or not any(live.waiting()):
        return ""
    holders = (
        device for device in live.members.values() if live.is_done(device) and device.is_present(live.channel, now)
    )
    return (
        "" if any(device.facts.reachable and not device.enrolment.metered for device in holders) else snapshot_problem
    )


def progress_of(
    live: Round, devices: Mapping[str, Device], stuck: str, outage: str, now: float, *, names: bool
) -> RoundProgress:
    delivered, missing = [], {}
    hopeful = on_trial = saved = 0
    for name, outcome in live.outcomes.items():
        if outcome.finished is not None:
            delivered.append(name)
            saved += max(0, live.config.size - outcome.wire_bytes)
        elif why := why_not(live, devices.get(name), now) or stuck:
            missing[name] = f"{why}; {outage}" if outage else why
        elif devices[name].channels.is_trying(live.channel):
            hopeful, on_trial = hopeful + 1, on_trial + (not outage)
            missing[name] = outage or "it has the model, and accept_model is still trying it"
        else:
            hopeful += 1
            state = "not responding" if devices[name].is_unresponsive(now) else "in progress"
            missing[name] = outage or f"{state}, at {outcome.verified_bytes / max(1, live.config.size):.0%}"
    return RoundProgress(
        live.number,
        len(delivered),
        hopeful,
        on_trial,
        sum(outcome.verified_bytes for outcome in live.outcomes.values()),
        sum(outcome.wire_bytes for outcome in live.outcomes.values()),
        saved,
        sorted(delivered) if names else [],
        missing if names else {},
    )


def why_not(live: Round, device: Device | None, now: float) -> str:
    if not device:
        return "forgotten"
    if device.enrolment.revoked:
        return "revoked"
    if (target := device.channels.target(live.channel)) > live.number:
        return f"given the newer round {target}"
    if device.channels.is_leaving(live.channel):
        return "the channel was removed"
    if target < live.number:
        return "the channel was removed, or it was revoked and enrolled again after this round began"
    if live.record.cancelled:
        return "the round was cancelled"
    if not (device.facts.online or device.is_cloned(now)):
        return device.absence
    return device.upgrade_advice or device.channels.failure(live.channel)
