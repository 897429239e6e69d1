"""Knows which replies are on disk, keeps the root told of them, and deletes those that are no longer wanted."""

import asyncio
import errno
import logging
import math
import random
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from edge_agent.replies import folder as replies
from edge_agent.service.channel import Channel
from edge_agent.storage.layout import REPLIES_FOLDER, names_in
from treecast_core.errors import reason
from treecast_core.protocol.messages import Addresses, Peer
from treecast_core.protocol.names import ROOT
from treecast_core.relay.links import LinkPool
from treecast_core.relay.wire import frames
from treecast_core.system.daemon import now, wait_for
from treecast_core.system.disk import Disk
from treecast_core.system.files import remove

log = logging.getLogger(__name__)

LOOK_SECONDS = 10
HEARTBEAT_SECONDS = 20
MIN_DIAL_SECONDS = 0.5
KEPT_SECONDS = 3600  # A reply that was taken stays this long, unless a newer round comes: collect may follow average.


@dataclass
class Reply:
    path: Path
    channel: str
    notice: frames.Notice
    taken_at: float = math.inf
    is_refused: bool = False


class Keeper:
    def __init__(
        self,
        agent_folder: Path,
        disk: Disk,
        channels: Iterable[Channel],
        links: LinkPool,
        root: Callable[[], Addresses],
        on_summable: Callable[[], None],
    ) -> None:
        self._folder, self._disk, self._channels = agent_folder / REPLIES_FOLDER, disk, channels
        self._links, self._root, self._on_summable = links, root, on_summable
        self._replies: dict[str, Reply] = {}  # By file name.
        self._dial_at, self._dial_pause = 0.0, MIN_DIAL_SECONDS
        self._woken = asyncio.Event()

    def find(self, number: int) -> Reply | None:
        return next((reply for reply in self._replies.values() if reply.notice.round == number), None)

    def model_path(self, reply: Reply) -> Path | None:
        channel = self._channel_of(reply)
        model = channel.store.find(reply.notice.model) if channel else None
        return model.path if model else None

    def look(self) -> None:
        self._woken.set()

    def review(self) -> None:
        """Something has happened to a channel."""
        if not all(map(self._is_wanted, self._replies.values())):
            self.look()

    def on_root_back(self) -> None:
        self._forget_failed_dials()
        self.look()

    def _forget_failed_dials(self) -> None:
        self._dial_at, self._dial_pause = 0, MIN_DIAL_SECONDS
        self._links.forget_failures(ROOT)

    def on_root_link_changed(self) -> None:
        for reply in self._replies.values():
            self._tell(reply.notice)
            self.look()

    def on_receipt(self, receipt: frames.Receipt) -> None:
        if reply := self.find(receipt.round):
            reply.taken_at, reply.is_refused = min(reply.taken_at, now()), receipt.is_refused
            self.review()

    async def run(self) -> None:
        while True:
            with suppress(OSError):  # A trainer that meets a bad disk says so.
                await self._take_stock()
            self._keep_link()
            is_dialling = self._replies and ROOT not in self._links
            await wait_for(self._woken, max(MIN_DIAL_SECONDS, self._dial_at - now()) if is_dialling else LOOK_SECONDS)

    async def _take_stock(self) -> None:
        stored = {model.round for channel in self._channels for model in channel.store.models}
        unwanted = {name for name, reply in self._replies.items() if not self._is_wanted(reply)}
        found = await self._disk.run(_tidy, self._folder, dict(self._replies), unwanted, stored)
        before, self._replies = self._replies, found
        for name in before.keys() - found.keys():
            self._tell(frames.Withdrawal(before[name].notice.round))
        for reply in (found[name] for name in found.keys() - before.keys()):
            log.info("Round %d: a reply of %d bytes is ready", reply.notice.round, reply.notice.size)
            self._tell(reply.notice)
            self._forget_failed_dials()
            if reply.notice.layout:
                self._on_summable()

    def _channel_of(self, reply: Reply) -> Channel | None:
        return next((channel for channel in self._channels if channel.name == reply.channel), None)

    def _is_wanted(self, reply: Reply) -> bool:
        number, channel = reply.notice.round, self._channel_of(reply)
        if reply.is_refused or not channel or channel.is_removed:
            return False
        if number < channel.round:
            return reply.taken_at == math.inf and any(model.round == number for model in channel.store.models)
        return now() < reply.taken_at + KEPT_SECONDS and not (channel.target and channel.target.place.cancelled)

    def _tell(self, frame: frames.Frame) -> None:
        if link := self._links.get(ROOT):
            link.send(frame)

    def _keep_link(self) -> None:
        """The root may not be able to dial us when it wants the reply."""
        if not self._replies:
            return
        for link in self._links.all_to(ROOT):  # A sum under way stays on the link that it began on.
            if now() - link.last_sent >= HEARTBEAT_SECONDS:
                self._dial_pause = MIN_DIAL_SECONDS
                link.send(frames.Heartbeat())
        if ROOT not in self._links and now() >= self._dial_at:
            self._dial_at = now() + random.uniform(1, 2) * self._dial_pause
            self._dial_pause = min(LOOK_SECONDS, 1.5 * self._dial_pause)
            self._links.dial(Peer(ROOT, self._root()))


def _tidy(folder: Path, known: dict[str, Reply], unwanted: set[str], stored_rounds: set[int]) -> dict[str, Reply]:
    """Returns the replies that are left."""
    replies.clear_drafts(folder)
    found = {}
    for path in (folder / name for name in names_in(folder) if replies.round_of(name)):
        try:
            if path.name in unwanted:
                replies.replace_with_empty(path)
            elif path.name in known:
                found[path.name] = known[path.name]
            elif note := replies.read_note(path):
                found[path.name] = Reply(path, note.channel, note.notice)
            elif replies.round_of(path.name) not in stored_rounds:
                path.unlink()
        except OSError as error:
            if error.errno in (errno.EINVAL, errno.ELOOP):  # Any other trouble may pass.
                log.warning("The reply %s is deleted: %s", path, reason(error))
                with suppress(OSError):
                    remove(path)
    return found
