"""Writes the broker's retained messages: the key, and each device's config."""

import os

from coordinator.fleet.device import Device
from coordinator.fleet.fleet import Fleet
from coordinator.rounds.rounds import Rounds
from coordinator.service.keyring import Keyring
from coordinator.settings import CoordinatorSettings
from treecast_core.protocol.messages import PROTOCOL, Assignments, Bulletin, Introduction, Peer, encode, fitting
from treecast_core.protocol.mqtt import Broker
from treecast_core.protocol.names import Topics
from treecast_core.protocol.trust import Label, key_digest
from treecast_core.system.daemon import now


class Announcer:
    def __init__(
        self, settings: CoordinatorSettings, broker: Broker, keyring: Keyring, fleet: Fleet, rounds: Rounds
    ) -> None:
        self.epoch = self.key_digest = b""
        self._settings, self._broker, self._keyring, self._fleet, self._rounds = (
            settings,
            broker,
            keyring,
            fleet,
            rounds,
        )
        self._topics = Topics(settings.fleet)

    def start_epoch(self) -> None:
        """The broker may have lost everything, and what it retained may be stale. So we say it all again."""
        self.epoch = os.urandom(8)
        self.send_key()
        for device in self._fleet.devices.values():
            self.clear(device.id) if device.enrolment.revoked else self.send_config(device)

    def send_key(self) -> None:
        oldest_target = min(self._fleet.targets(), default=self._fleet.record.last_round + 1)
        revoked = self._keyring.revoked_since(oldest_target)
        bulletin = Bulletin(self._settings.fleet, self.epoch, (self._settings.host,), revoked, PROTOCOL)
        payload = self._keyring.signer.key_message(bulletin)
        self.key_digest = key_digest(payload)
        self._broker.publish(self._topics.key, payload, retain=True)

    def send_config(self, device: Device) -> None:
        """One retained message replaces another, so each holds all the places that the device may still lack."""
        sent = [each for live in self._rounds.targets_of(device) if (each := live.last_sent(device.id))]
        sent.sort(key=lambda each: -each.place.round)
        if due := [each for each in sent if not device.channels.has_confirmed(each.place)] or sent[:1]:
            payload = encode(Assignments(tuple(fitting(each.assignment for each in due))))
            self._broker.publish(self._topics.config(device.id), payload, retain=True)

    def introduce(self, peer: Peer, to: Device) -> None:
        signed = self._keyring.signer.sign(Label.INTRODUCTION, encode(Introduction(to.certificate, peer)))
        self._broker.publish(self._topics.config(to.id), encode(Assignments((), signed)), retain=False)

    def resend_overdue(self) -> None:
        """Repeats the config of each device from which a status is overdue: one of the two may have been dropped."""
        if self._broker.connected and not self._broker.backlog:
            overdue = (live.members[name] for live in self._rounds.loaded() for name in live.take_overdue(now()))
            for device in dict.fromkeys(overdue):
                self.send_config(device)

    def clear(self, name: str) -> None:
        self._broker.publish(self._topics.status(name), b"", retain=True)
        self._broker.publish(self._topics.config(name), b"", retain=True)
