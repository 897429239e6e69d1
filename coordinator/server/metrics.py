"""Prometheus metrics. None has a label for each device, so their number does not grow with the fleet."""

import asyncio
from collections.abc import Callable, Iterable
from pathlib import Path

from prometheus_client import CollectorRegistry, Metric, ProcessCollector, start_http_server
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from coordinator.control import ChannelView
from coordinator.service.service import Statistics
from coordinator.settings import SETTINGS_FILE, CoordinatorSettings
from treecast_core.protocol.messages import Kind
from treecast_core.system.sockets import port_in_use


class _ServiceCollector(Collector):
    def __init__(self, take_statistics: Callable[[], Statistics]) -> None:
        self._take_statistics, self._loop = take_statistics, asyncio.get_running_loop()

    def collect(self) -> Iterable[Metric]:
        return asyncio.run_coroutine_threadsafe(self._measure(), self._loop).result(10)

    async def _measure(self) -> list[Metric]:
        found = self._take_statistics()
        devices, number, latest = found.fleet.enrolled(), found.fleet.record.last_round, found.latest
        outcomes = list(latest.outcomes.values()) if latest else []
        finished = [outcome.finished for outcome in outcomes if outcome.finished is not None]
        gauges = {
            "broker_connected": ("Whether the coordinator has its broker.", found.is_connected),
            "devices_enrolled": ("Devices that are enrolled and not revoked.", len(devices)),
            "devices_online": ("Devices that are connected.", sum(device.online for device in devices)),
            "devices_missing_rounds": (
                "Devices that missed their last round in a channel.",
                sum(any(known.missed for known in device.facts.channels.values()) for device in devices),
            ),
            "round": ("The latest round's number.", number),
            "round_recipients": ("Devices that the latest round names.", len(outcomes)),
            "round_delivered": ("Devices that hold the latest round.", len(finished)),
            "round_seconds": ("Time to the latest round's last delivery so far.", max(finished, default=0)),
        }
        errors = CounterMetricFamily("treecast_errors", "Error reports from devices.", labels=["kind"])
        for kind in Kind:
            errors.add_metric([kind], found.error_counts.get(kind, 0))
        sent = CounterMetricFamily("treecast_sent_bytes", "Bytes sent by the root.", found.sent_bytes)
        totals: list[Metric] = [GaugeMetricFamily(f"treecast_{name}", *gauge) for name, gauge in gauges.items()]
        counts = {
            "received_bytes": ("Bytes of replies received by the root.", found.received_bytes),
            "replies_counted": (
                "Replies that an average or a collect has taken.",
                found.reply_counts.get("counted", 0),
            ),
            "replies_missing": ("Replies that one has ended without.", found.reply_counts.get("missing", 0)),
            "reply_setbacks": ("Groups that had to start again.", found.reply_counts.get("setbacks", 0)),
        }
        totals += [CounterMetricFamily(f"treecast_{name}", *count) for name, count in counts.items()]
        return [errors, sent, *totals, *_by_channel(found.channels)]


def _by_channel(channels: dict[str, ChannelView]) -> Iterable[Metric]:
    for field, meaning in (
        ("round", "The channel's latest round."),
        ("devices", "Devices that have a target in the channel."),
        ("behind", "Devices that do not hold their target in the channel."),
        ("replied", "Devices that have replied to their target in the channel."),
    ):
        family = GaugeMetricFamily(f"treecast_channel_{field}", meaning, labels=["channel"])
        for name, view in channels.items():
            family.add_metric([name], getattr(view, field))
        yield family


def start(take_statistics: Callable[[], Statistics], settings: CoordinatorSettings, folder: Path) -> None:
    registry = CollectorRegistry()
    registry.register(_ServiceCollector(take_statistics))
    ProcessCollector(registry=registry)
    try:
        start_http_server(settings.metrics_port, settings.metrics_host, registry)
    except OSError as error:
        raise port_in_use(settings.metrics_port, error, f"metrics_port in {folder / SETTINGS_FILE}") from None
