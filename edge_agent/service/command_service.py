"""The far end of the runner's socket. systemd starts it for one command, as a user who cannot read the key."""

import asyncio
import socket
import sys
from contextlib import closing, suppress

import msgspec

from edge_agent.service.runner import MAX_MESSAGE_BYTES, run_child
from treecast_core.errors import UsageError
from treecast_core.system.framing import framed, read_message


async def serve_command() -> None:
    """Takes a file for the output, then the words and variables. Answers with why it failed, or with nothing."""
    try:
        sock = socket.socket(fileno=sys.stdin.fileno())
        (output,) = socket.recv_fds(sock, 1, 1)[1]
        reader, writer = await asyncio.open_unix_connection(sock=sock)
        request = await read_message(reader, MAX_MESSAGE_BYTES)
        words, variables = msgspec.json.decode(request, type=tuple[list[str], dict[str, str]])
    except (OSError, EOFError, ValueError):
        raise UsageError("No agent sent a command. Only systemd runs this; set on_model in agent.yaml.") from None
    command = asyncio.create_task(run_child(words, variables, output))

    async def stop_when_the_agent_hangs_up() -> None:
        with suppress(OSError):
            await reader.read(1)
        command.cancel()

    watcher = asyncio.create_task(stop_when_the_agent_hangs_up())
    with closing(writer):
        writer.write(framed((await command).encode(errors="replace")))
    watcher.cancel()
