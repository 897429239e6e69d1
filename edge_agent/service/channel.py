"""One channel on a device: its target, the transfer towards it, its stored models and its `on_model`."""

import asyncio
import logging
from collections.abc import Callable
from contextlib import suppress

from edge_agent.service.on_model import OnModel
from edge_agent.service.transfer import Changed, Transfer, TransferContext
from edge_agent.storage.layout import ModelFolder
from edge_agent.storage.state import StateFile
from edge_agent.storage.store import Store
from treecast_core.protocol.messages import REPORTED_MODELS, Held, Kind, Position
from treecast_core.protocol.trust import Target
from treecast_core.relay.content.chunk_file import Unavailable
from treecast_core.relay.events import Fault
from treecast_core.relay.sending.upload import Offer
from treecast_core.system.daemon import wait_for

log = logging.getLogger(__name__)

REMOVAL_RETRY_SECONDS = 10


class Channel:
    def __init__(
        self, name: str, state_file: StateFile, context: TransferContext, on_removed: Callable[["Channel"], None]
    ) -> None:
        settings = state_file.settings
        self.name, self.store = name, Store(state_file.folder, name, settings.keep_models)
        self.target: Target | None = None
        self.transfer: Transfer | None = None
        self._state_file, self._context, self._on_removed = state_file, context, on_removed
        self._disk, self._emit = context.disk, context.emit
        self._on_model = OnModel(settings.command("on_model"), self.store, state_file, self._disk, self._on_trouble)
        self._transfer_replaced = asyncio.Event()
        self._owes_save = False  # Once a removal is confirmed the coordinator forgets it, so we must not.

    @property
    def round(self) -> int:
        return self._state_file.trust.mark(self.name).round

    @property
    def is_removed(self) -> bool:
        return self._state_file.channel(self.name).is_removed

    @property
    def report_interval(self) -> float | None:
        """The time between reports of progress, while there is any."""
        return self.transfer.target.place.report_ms / 1000 if self.transfer and self.transfer.is_receiving else None

    def position(self) -> Position:
        if self.transfer:
            return self.transfer.position()
        revision = self.target.place.revision if self.target and not self._owes_save else 0
        return Position(self.name, self.round, revision, failure=self._state_file.state.upgrade_advice)

    def held(self) -> list[Held]:
        models = [] if self.is_removed else self.store.models[:REPORTED_MODELS]
        return [Held(model.round, model.sha256, self.name) for model in models]

    def offer(self, round_number: int) -> Offer | Unavailable:
        if round_number > self.round or not self.target:
            return Unavailable.NOT_YET
        return self.transfer.offer() if self.transfer and round_number == self.round else Unavailable.GONE

    def adopt(self, target: Target) -> None:
        self.target = target
        if self.transfer and self.transfer.target.config == target.config and not target.place.cancelled:
            self.transfer.follow(target)
        else:
            self.replace_transfer()

    def replace_transfer(self) -> None:
        """Starts on the target afresh, or on nothing if that cannot be had."""
        target, self.transfer, self._owes_save = self.target, None, self.is_removed
        if self.is_removed:
            log.info("The channel %s was removed", self.name)
        elif target and target.place.cancelled:
            log.info("Round %d was cancelled", target.config.round)
        elif target and not self._state_file.state.upgrade_advice:
            config = target.config
            log.info("Round %d: %s, %d bytes, in the channel %s", config.round, config.name, config.size, self.name)
            self.transfer = Transfer(target, self.store, self._context)
        self._transfer_replaced.set()
        self._emit(Changed.OFFER)

    def on_model_damaged(self, folder: ModelFolder) -> None:
        is_target = folder.round == self.round
        detail = f"the stored model of round {folder.round} was damaged or deleted"
        self._emit(Fault(self.round, Kind.STORED_CHUNK if is_target else Kind.BAD_BASE, detail))
        withdrawing = self._disk.run(self.store.withdraw, folder, is_target)
        withdrawing.add_done_callback(lambda _: self._emit(Changed.STATUS))
        if is_target:
            self.replace_transfer()

    def _on_trouble(self, fault: Fault | None) -> None:
        if fault:
            self._emit(fault)
        self._emit(Changed.STATUS)

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            await wait_for(self._transfer_replaced, None)  # By then all its stored models are known.
            if self._state_file.settings.command("on_model"):
                tasks.create_task(self._on_model.run())
            await self._run_transfers()

    async def _run_transfers(self) -> None:
        while True:
            async with asyncio.TaskGroup() as tasks:
                running = tasks.create_task(self._run_transfer())
                await wait_for(self._transfer_replaced, None)
                running.cancel()
            # A commit that was under way goes on, and may bring a model by the time that the disk is free.
            self._disk.run(lambda: None).add_done_callback(lambda _: self._on_model.on_new_model())

    async def _run_transfer(self) -> None:
        with suppress(OSError):  # What could not be tidied away now is tidied later.
            if current := self.transfer:
                if (removed_at := current.target.place.removed_at) and self.store.models:  # We had missed that.
                    with suppress(OSError):
                        await self._disk.run(self.store.purge, removed_at)
                await current.run()
                self._on_model.on_new_model()
                await self._disk.run(self.store.prune)
            elif self.is_removed:
                await self._remove()
            elif self.target and self.target.place.cancelled:
                await self._disk.run(self.store.incoming.clear)

    async def _remove(self) -> None:
        last_round = self.round
        while True:
            with suppress(OSError):  # On a full disk, deleting makes the room for this.
                await self._context.save_state()
                if self._owes_save and self.is_removed:
                    self._owes_save = False
                    self._emit(Changed.STATUS)
            with suppress(OSError):
                if await self._disk.run(self.store.remove_channel, last_round):
                    break
            await asyncio.sleep(REMOVAL_RETRY_SECONDS)
        if self.is_removed:  # A new round may have come just now.
            self._on_removed(self)
