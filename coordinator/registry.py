"""The coordinator's database. The service and the admin commands write different columns, so both can run at once."""

import sqlite3
from collections import Counter
from collections.abc import Iterable, Iterator, Set
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

from msgspec import DecodeError, msgpack, structs

from coordinator.migrations import Format1Facts, with_default_channel
from coordinator.records import Enrolment, ErrorRecord, Facts, FleetRecord, Outcome, RoundRecord, RoundSummary
from treecast_core.errors import TreecastError, Untrusted, UsageError
from treecast_core.protocol.messages import RoundConfig, Signed, decode
from treecast_core.system.files import write_atomically

FILE = "registry.db"
FORMAT = 2
KEPT_ROUNDS = 100  # In each channel.
KEPT_ERRORS_PER_DEVICE = 200
UNDATED = -1  # In place of a revocation's round, until `serve` has taken it in.
RESTORE = "Restore it from a backup made with `treecast backup`"

T = TypeVar("T")

SCHEMA = f"""
PRAGMA journal_mode = WAL;
CREATE TABLE devices (id TEXT PRIMARY KEY, enrolment BLOB NOT NULL, facts BLOB NOT NULL);
CREATE TABLE revocations (certificate BLOB PRIMARY KEY, round INTEGER NOT NULL);
CREATE TABLE tokens (id TEXT PRIMARY KEY, digest BLOB NOT NULL, expires REAL NOT NULL, enrolment BLOB NOT NULL);
CREATE TABLE rounds (number INTEGER PRIMARY KEY, record BLOB NOT NULL, hashes BLOB NOT NULL);
CREATE TABLE outcomes (round INTEGER, device TEXT, outcome BLOB NOT NULL, PRIMARY KEY (round, device)) WITHOUT ROWID;
CREATE TABLE errors (
    round INTEGER, device TEXT, kind TEXT, chunk INTEGER, sender TEXT, detail TEXT, time REAL, sequence INTEGER,
    UNIQUE (device, sequence, round, kind)
);
CREATE TABLE totals (totals BLOB NOT NULL);
PRAGMA user_version = {FORMAT};
"""


@dataclass
class Changes:
    """The service's writes, encoded on its loop and committed together on the disk's thread."""

    fleet: bytes
    facts: list[tuple[bytes, str]] = field(default_factory=list)
    rounds: list[tuple[int, bytes, bytes]] = field(default_factory=list)
    outcomes: list[tuple[int, str, bytes]] = field(default_factory=list)
    errors: list[ErrorRecord] = field(default_factory=list)


@dataclass(frozen=True)
class TokenRecord:
    id: str
    digest: bytes
    expires: float
    enrolment: Enrolment  # For the devices that join with it.


class Registry:
    def __init__(self, folder: Path) -> None:
        self._path = folder / FILE
        if not self._path.exists():
            raise TreecastError(f"{self._path} is missing. {RESTORE}.")
        with self._explained():
            self._db = sqlite3.connect(
                f"{self._path.absolute().as_uri()}?mode=rw",
                timeout=30,
                isolation_level=None,
                check_same_thread=False,
                uri=True,
            )
        if not (found := self._rows("PRAGMA user_version")[0][0]):
            raise self._damaged("it is empty")
        self._format: int = found
        self._channel_of: dict[int, str] = {}
        if found > FORMAT:
            raise UsageError(f"{self._path} is in format {found}, and this treecast reads {FORMAT}. Upgrade treecast.")

    @staticmethod
    def create(folder: Path) -> None:
        write_atomically(folder / FILE, b"")
        with closing(sqlite3.connect(folder / FILE)) as db:
            db.executescript(SCHEMA)
            db.execute("INSERT INTO totals VALUES (?)", [msgpack.encode(FleetRecord())])
            db.commit()

    def close(self) -> None:
        self._db.close()

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except UnicodeDecodeError:
            raise self._damaged("it has text that cannot be read") from None
        except sqlite3.Error as error:
            name = getattr(error, "sqlite_errorname", "")
            if not name or name.startswith(("SQLITE_CORRUPT", "SQLITE_NOTADB", "SQLITE_ERROR")):
                raise self._damaged(str(error)) from None
            raise TreecastError(
                f"Cannot use {self._path}: {error}. Check its permissions and the free space."
            ) from None

    def _damaged(self, why: str) -> TreecastError:
        return TreecastError(f"{self._path} is damaged: {why}. {RESTORE}.")

    def _decode(self, data: bytes, kind: type[T]) -> T:
        try:
            return msgpack.decode(data, type=kind)
        except (DecodeError, UnicodeDecodeError, TypeError) as error:
            raise self._damaged(f"a record cannot be read ({error})") from None

    def _rows(self, query: str, *values: object) -> list[sqlite3.Row]:
        with self._explained():
            return self._db.execute(query, values).fetchall()

    @contextmanager
    def transaction(self) -> Iterator[None]:
        self._rows("BEGIN IMMEDIATE")
        with self._explained(), self._db:
            yield

    def change_count(self) -> int:
        """It differs whenever another connection has written since the last call."""
        return int(self._rows("PRAGMA data_version")[0][0])

    def copy_to(self, path: Path) -> None:
        with self._explained(), closing(sqlite3.connect(path)) as copy:
            self._db.backup(copy)

    # Devices and tokens

    def devices(self) -> dict[str, tuple[Enrolment, Facts]]:
        rows = self._rows("SELECT id, enrolment, facts FROM devices ORDER BY id")
        return {row[0]: (self._decode(row[1], Enrolment), self._facts(row[2])) for row in rows}

    def _facts(self, data: bytes) -> Facts:
        facts = self._decode(data, Facts)
        return facts if facts.channels else with_default_channel(facts, self._decode(data, Format1Facts))

    def enrolments(self) -> dict[str, Enrolment]:
        rows = self._rows("SELECT id, enrolment FROM devices ORDER BY id")
        return {row[0]: self._decode(row[1], Enrolment) for row in rows}

    def device_count(self) -> int:
        return int(self._rows("SELECT count(*) FROM devices")[0][0])

    def enrolment(self, device: str) -> Enrolment | None:
        rows = self._rows("SELECT enrolment FROM devices WHERE id = ?", device)
        return self._decode(rows[0][0], Enrolment) if rows else None

    def set_enrolment(self, device: str, enrolment: Enrolment) -> None:
        query = "INSERT INTO devices VALUES (?, ?, ?) ON CONFLICT (id) DO UPDATE SET enrolment = excluded.enrolment"
        self._rows(query, device, msgpack.encode(enrolment), msgpack.encode(Facts()))

    def remove_device(self, device: str) -> None:
        self._rows("DELETE FROM devices WHERE id = ?", device)

    def add_revocation(self, certificate: bytes) -> None:
        """Only `serve` knows the last round in which it has a place, since a round may be starting just now."""
        self._rows("INSERT OR IGNORE INTO revocations VALUES (?, ?)", certificate, UNDATED)

    def date_revocations(self, last_round: int) -> None:
        if self._rows("SELECT 1 FROM revocations WHERE round = ?", UNDATED):
            self._rows("UPDATE revocations SET round = ? WHERE round = ?", last_round, UNDATED)

    def revocations(self) -> dict[bytes, int]:
        """Each revoked certificate, with the last round in which it may have had a place."""
        return {row[0]: row[1] for row in self._rows("SELECT certificate, round FROM revocations ORDER BY rowid")}

    def add_token(self, token: TokenRecord) -> None:
        values = token.id, token.digest, token.expires, msgpack.encode(token.enrolment)
        self._rows("INSERT INTO tokens VALUES (?, ?, ?, ?)", *values)

    def remove_token(self, token_id: str) -> bool:
        with self._explained():
            return bool(self._db.execute("DELETE FROM tokens WHERE id = ?", [token_id]).rowcount)

    def tokens(self) -> list[TokenRecord]:
        rows = self._rows("SELECT id, digest, expires, enrolment FROM tokens ORDER BY expires")
        return [TokenRecord(row[0], row[1], row[2], self._decode(row[3], Enrolment)) for row in rows]

    # Rounds and errors

    def fleet_record(self) -> FleetRecord:
        if not (rows := self._rows("SELECT totals FROM totals")):
            raise self._damaged("the fleet's record is missing")
        return self._decode(rows[0][0], FleetRecord)

    def round_numbers(self) -> list[int]:
        return [row[0] for row in self._rows("SELECT number FROM rounds ORDER BY number")]

    def round(self, number: int) -> tuple[RoundRecord, bytes, dict[str, Outcome]]:
        """Its record, its hash list and its recipients."""
        rows = self._rows("SELECT record, hashes FROM rounds WHERE number = ?", min(number, 1 << 62))
        if not rows:
            known = self.round_numbers()
            advice = f"The latest is round {known[-1]}." if known else "Start one with `treecast publish FILE`."
            raise TreecastError(f"There is no record of {f'round {number}' if number else 'any round'}. {advice}")
        outcomes = self._rows("SELECT device, outcome FROM outcomes WHERE round = ?", number)
        decoded = {row[0]: self._decode(row[1], Outcome) for row in outcomes}
        record = self._decode(rows[0][0], RoundRecord)
        self._config_of(number, record.signed)
        return record, rows[0][1], decoded

    def _config_of(self, number: int, signed: Signed) -> RoundConfig:
        try:
            return decode(signed.payload, RoundConfig)
        except Untrusted as error:
            raise self._damaged(f"round {number} cannot be read ({error})") from None

    def summary(self, number: int) -> tuple[RoundConfig, bool] | None:
        """Its config, and whether it was cancelled."""
        if not (rows := self._rows("SELECT record FROM rounds WHERE number = ?", number)):
            return None
        summary = self._decode(rows[0][0], RoundSummary)
        return self._config_of(number, summary.signed), summary.cancelled

    def deliveries(self, number: int) -> tuple[int, int]:
        """How many have had the round, and how many it names. An Outcome leaves `finished` out until it is set."""
        query = "SELECT total(instr(outcome, ?) > 0), count(*) FROM outcomes WHERE round = ?"
        delivered, recipients = self._rows(query, msgpack.encode("finished"), number)[0]
        return int(delivered), recipients

    def errors(self, round_number: int | None = None) -> list[ErrorRecord]:
        rows = self._rows("SELECT * FROM errors WHERE ?1 IS NULL OR round = ?1 ORDER BY rowid", round_number)
        return [ErrorRecord(*row) for row in rows]

    def commit(self, changes: Changes) -> None:
        with self.transaction():
            self._db.execute("UPDATE totals SET totals = ?", [changes.fleet])
            self._db.executemany("UPDATE devices SET facts = ? WHERE id = ?", changes.facts)
            self._db.executemany(
                "INSERT INTO rounds VALUES (?, ?, ?) ON CONFLICT (number) DO UPDATE SET record = excluded.record",
                changes.rounds,
            )
            self._db.executemany("INSERT OR REPLACE INTO outcomes VALUES (?, ?, ?)", changes.outcomes)
            self._add_errors(changes.errors)
            if self._format < FORMAT:  # An earlier release would now misread it.
                self._db.execute(f"PRAGMA user_version = {FORMAT}")
        self._format = FORMAT

    def _add_errors(self, errors: Iterable[ErrorRecord]) -> None:
        self._db.executemany("INSERT OR IGNORE INTO errors VALUES (?,?,?,?,?,?,?,?)", map(structs.astuple, errors))
        self._db.executemany(  # The bound is for each device, so that a noisy one pushes out nobody else's.
            "DELETE FROM errors WHERE rowid IN "
            "(SELECT rowid FROM errors WHERE device = ? ORDER BY rowid DESC LIMIT -1 OFFSET ?)",
            [(device, KEPT_ERRORS_PER_DEVICE) for device in {error.device for error in errors}],
        )

    def forget_old_rounds(self, targets: Set[int]) -> None:
        """A channel with no target any more keeps only those of its rounds that are among the last of all."""
        if len(numbers := self.round_numbers()) <= KEPT_ROUNDS:
            return
        for number in numbers:
            if number not in self._channel_of and (summary := self.summary(number)):
                self._channel_of[number] = summary[0].channel
        self._channel_of = channel_of = {number: self._channel_of[number] for number in numbers}
        live, newer, old = {channel_of.get(number) for number in targets}, Counter[str](), []
        for age, number in enumerate(reversed(numbers)):
            channel = channel_of[number]
            if number not in targets and (newer[channel] if channel in live else age) >= KEPT_ROUNDS:
                old.append([number])
            newer[channel] += 1
        if old:
            with self.transaction():
                self._db.executemany("DELETE FROM rounds WHERE number = ?", old)
                self._db.executemany("DELETE FROM outcomes WHERE round = ?", old)
