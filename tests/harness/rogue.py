"""A real agent with one thing wrong: rogue.py FAULT run --dir FOLDER."""

import errno
import fcntl
import os
import pathlib
import socket
import sys
import time

import msgspec

from edge_agent.cli import main
from treecast_core.relay.content.chunk_file import ChunkFile
from treecast_core.relay.wire import frames
from treecast_core.relay.wire.tcp import TlsLink

HONEST_CHUNKS = 3
fault, sent, last_trickle = sys.argv.pop(1), 0, 0.0
write = TlsLink.write


def tampered(link, data):
    global sent, last_trickle
    frame = msgspec.msgpack.decode(data[4:], type=frames.Frame)
    sent += (is_chunk := isinstance(frame, frames.Chunk))
    if sent <= HONEST_CHUNKS or (not is_chunk and fault != "silent"):
        write(link, data)
    elif fault == "lies":
        write(link, data[:-1] + bytes([data[-1] ^ 1]))
    elif fault == "oversized":
        write(link, (1 << 30).to_bytes(4) + data[4:])
    elif fault == "trickles" and time.monotonic() > last_trickle + 3:
        last_trickle = time.monotonic()
        write(link, data)


def die_in(owner, name, when):
    real = getattr(owner, name)

    def dying(*arguments, **options):
        if when == "after":
            real(*arguments, **options)
        os._exit(9)

    setattr(owner, name, dying)


def torn_write(file, batch, real=ChunkFile._write):
    index = max(batch)
    real(file, batch | {index: batch[index][:100]} if index > 20 else batch)
    if index > 20:
        os._exit(9)


def not_permitted(*_, **__):
    raise PermissionError(errno.EPERM, "Operation not permitted")


def ignoring_case(real):
    """Only the entries of a folder model are named by bytes."""

    def call(path, *rest, **options):
        if isinstance(path, bytes):
            path = os.path.join(os.path.dirname(path), os.path.basename(path).lower())
        return real(path, *rest, **options)

    return call


def refusing(real):
    def call(sock, level, option, *rest):
        if level == socket.IPPROTO_TCP or (level, option) == (socket.SOL_SOCKET, socket.SO_RCVLOWAT):
            raise OSError(errno.ENOPROTOOPT, "Protocol not available")
        return real(sock, level, option, *rest)

    return call


if fault in ("lies", "oversized", "trickles", "silent", "heartbeats"):
    TlsLink.write = tampered
    if fault != "silent":  # It keeps its children's hopes up for ever.
        from treecast_core.relay.sending.streams import SendStream

        SendStream.is_waited_on = property(lambda stream: True)
elif fault == "dies in a write":
    ChunkFile._write = torn_write
elif fault == "dies before the sync":
    die_in(ChunkFile, "sync", "before")
elif fault.endswith("the rename"):
    die_in(pathlib.Path, "rename", fault.split()[1])
elif fault == "has a FAT disk":
    os.link = os.symlink = os.chmod = not_permitted
elif fault == "has a disk that ignores case":
    for owner, name in ((os, "open"), (os, "mkdir"), (os, "stat"), (os, "chmod")):
        setattr(owner, name, ignoring_case(getattr(owner, name)))
elif fault == "has a bare kernel":
    fcntl.ioctl = not_permitted
    socket.socket.setsockopt, socket.socket.getsockopt = map(
        refusing, (socket.socket.setsockopt, socket.socket.getsockopt)
    )
elif fault == "keeps alive briefly":
    from treecast_core.protocol import mqtt_connection

    mqtt_connection.KEEP_ALIVE_SECONDS, mqtt_connection.CHECK_SECONDS = 2, 0.9
else:
    sys.exit(f"unknown fault {fault}")
main()
