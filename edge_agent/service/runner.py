"""Runs one of the user's commands to its end: as a child, or through the command service that `install` sets up."""

import asyncio
import json
import os
import re
import signal
import socket
from collections.abc import Mapping, Sequence
from contextlib import closing, suppress

import msgspec

from edge_agent.service.output import Output
from edge_agent.storage.models import Model
from treecast_core.errors import Untrusted, printable, reason
from treecast_core.system.framing import framed, read_message

PLACEHOLDERS = ("path", "round", "sha256", "channel")
SOCKET_VARIABLE = "TREECAST_COMMAND_SOCKET"
SERVICE_VARIABLES = ("NOTIFY_SOCKET", "WATCHDOG_USEC", "WATCHDOG_PID")
MAX_MESSAGE_BYTES = 1 << 20
MAX_FAILURE_CHARACTERS = 240
MAX_NAME_CHARACTERS = 80
SIGNAL_SECONDS = 1.0  # A signal that is stopping the whole service reaches the agent within this time.
STOP_SECONDS = 5.0  # A command that is asked to stop has this long before it is killed.


def fill_in(words: Sequence[str], model: Model) -> tuple[list[str], dict[str, str]]:
    """A hook's words and variables for this model."""
    # Each word stays one argument, whatever the model is called.
    pattern = rf"\{{({'|'.join(PLACEHOLDERS)})\}}"
    words = [re.sub(pattern, lambda found: str(getattr(model, found[1])), word) for word in words]
    variables = {
        "TREECAST_MODEL": str(model.path),
        "TREECAST_ROUND": str(model.round),
        "TREECAST_SHA256": model.sha256,
        "TREECAST_CHANNEL": model.channel,
        "TREECAST_METADATA": json.dumps(model.metadata),
    }
    return words, variables


async def run_command(
    words: Sequence[str], variables: Mapping[str, str], output: Output | None = None, *, own_group: bool = False
) -> str:
    """Returns why it failed, with the end of its output, or nothing. Cancelling it stops the command.

    A caller that wants to see the output meanwhile gives its own `output`, which is closed at the end. With
    `own_group`, stopping the command stops its children too.
    """
    with closing(output or Output()) as output:
        if path := os.environ.get(SOCKET_VARIABLE):  # There, systemd ends all that the command has started.
            failure = await _run_in_service(path, words, variables, output.fd)
        else:
            failure = await run_child(words, variables, output.fd, own_group=own_group)
    return with_ending(failure, output) if failure else ""


def with_ending(failure: str, output: Output) -> str:
    """The text, and then as much of the output's end as there is room for."""
    failure = printable(failure)[:MAX_FAILURE_CHARACTERS]
    room = MAX_FAILURE_CHARACTERS - len(failure) - len(": ")
    ending = output.ending()
    return f"{failure}: {_last(ending, room)}" if ending and room > len("...") else failure


async def run_child(words: Sequence[str], variables: Mapping[str, str], output: int, *, own_group: bool = False) -> str:
    """Runs it as this user, with both of its streams on the file `output`. Returns why it failed, or nothing."""
    name = _last(words[0], MAX_NAME_CHARACTERS)
    environment = {key: value for key, value in os.environ.items() if key not in SERVICE_VARIABLES} | {**variables}
    try:
        process = await asyncio.create_subprocess_exec(
            *words,
            stdin=asyncio.subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            env=environment,
            start_new_session=own_group,
        )
    except (OSError, ValueError) as error:
        return f"cannot start {name}: {reason(error)}"
    try:
        status = await process.wait()
    except asyncio.CancelledError:
        await _stop(process)
        if own_group:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
        raise
    if status in (-signal.SIGTERM, -signal.SIGINT, 128 + signal.SIGTERM, 128 + signal.SIGINT):
        await asyncio.sleep(SIGNAL_SECONDS)  # If the same signal cancels us, the command was cut short, not failed.
    return f"{name} ended with status {status}" if status else ""


async def _stop(process: asyncio.subprocess.Process) -> None:
    with suppress(ProcessLookupError):
        process.terminate()
        try:
            await asyncio.wait_for(process.wait(), STOP_SECONDS)
        except TimeoutError:
            process.kill()
            await process.wait()


async def _run_in_service(path: str, words: Sequence[str], variables: Mapping[str, str], output: int) -> str:
    """There is no falling back to a child, which could read the device's key."""
    name = _last(words[0], MAX_NAME_CHARACTERS)
    os.fchmod(output, 0o622)  # The other user may open the pipe again, as /dev/stderr.
    with socket.socket(socket.AF_UNIX) as sock:
        sock.setblocking(False)
        try:
            sock.connect(path)
            socket.send_fds(sock, [b"\0"], [output])
        except OSError as error:
            return f"cannot start {name}: no command service ({reason(error)}). Run `treecast-agent install` again"
        reader, writer = await asyncio.open_unix_connection(sock=sock)
        try:
            writer.write(framed(msgspec.json.encode([list(words), dict(variables)])))
            return (await read_message(reader, MAX_MESSAGE_BYTES)).decode(errors="replace")
        except (OSError, EOFError, Untrusted):
            await asyncio.sleep(SIGNAL_SECONDS)
            return f"{name} lost its service; see `journalctl -u 'treecast-agent-command@*'`"
        except asyncio.CancelledError:
            with suppress(OSError):  # Wait for its end, so that a restarted agent does not run two at once.
                writer.write_eof()
                await asyncio.wait_for(reader.read(1), STOP_SECONDS + SIGNAL_SECONDS)
            raise
        finally:
            writer.close()


def _last(text: str, characters: int) -> str:
    return text if len(text) <= characters else "..." + text[len("...") - characters :]
