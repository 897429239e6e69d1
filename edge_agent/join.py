"""Enrols this device over the network. Its private key never leaves it."""

import asyncio
import logging
import random
import re
import socket
import ssl
from contextlib import suppress
from hashlib import sha256
from pathlib import Path

import yaml
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from msgspec.structs import replace

from treecast_core.errors import TreecastError, UsageError, printable, reason
from treecast_core.protocol.joining import MAX_JOIN_BYTES, JoinReply, JoinRequest, Token
from treecast_core.protocol.messages import decode, encode
from treecast_core.protocol.names import check_device_id
from treecast_core.system import keys
from treecast_core.system.bundle import SETTINGS_FILE, device_credentials, write_bundle, write_key
from treecast_core.system.daemon import now
from treecast_core.system.framing import framed, read_message
from treecast_core.system.proxy import Egress, ProxyError
from treecast_core.system.sockets import answer_within, show
from treecast_core.system.tls import JOIN_PROTOCOL, fingerprint

log = logging.getLogger(__name__)

JOIN_SECONDS, CONNECT_SECONDS = 40, 10
MAX_RETRY_SECONDS = 60
REMINDER_SECONDS = 3600


class NotNow(TreecastError):
    """Joining may work later with the same token."""


def default_id() -> str:
    """The same on every boot and after a new flash, and different on each device flashed from one image."""
    marks = [_read(path) for path in ("/sys/firmware/devicetree/base/serial-number", "/etc/machine-id")]
    for adapter in sorted(path.name for path in Path("/sys/class/net").glob("*")):
        if (
            Path("/sys/class/net", adapter, "device").exists()
            and _read(f"/sys/class/net/{adapter}/addr_assign_type") == "0"
        ):
            marks[1] = _read(f"/sys/class/net/{adapter}/address")  # Images often carry one machine-id.
            break
    host = re.sub(r"[^A-Za-z0-9-]", "", socket.gethostname().partition(".")[0]).strip("-")[:40] or "device"
    return f"{host}-{sha256((marks[0] or marks[1]).encode()).hexdigest()[:8]}"


def _read(path: str) -> str:
    with suppress(OSError):
        return Path(path).read_text(errors="replace").strip("\0\n")
    return ""


async def join(folder: Path, token: Token, device: str, proxy: str = "") -> None:
    egress = Egress(proxy, "--proxy")
    if (folder / SETTINGS_FILE).exists():
        raise UsageError(f"{folder} already belongs to an enrolled device. Use another --dir, or remove it first.")
    key_file = device_credentials(folder).key
    if not key_file.exists():  # Kept from a try whose reply was lost, the same key gets the same id again.
        write_key(folder, keys.key_to_pem(keys.new_key()))
    signing_request = x509.CertificateSigningRequestBuilder(x509.Name([])).sign(
        keys.key_from_pem(key_file.read_bytes()), hashes.SHA256()
    )
    request = JoinRequest(
        token.secret, check_device_id(device), signing_request.public_bytes(serialization.Encoding.DER)
    )
    try:
        async with answer_within(JOIN_SECONDS):
            reply = await _exchange(token, request, egress)
    except (OSError, EOFError) as error:
        usual = "Check that `treecast serve` runs and that its firewall opens this port"
        advice = error.advice if isinstance(error, ProxyError) else usual
        where = show((token.host, token.port))
        raise NotNow(f"Cannot reach the coordinator at {where}: {reason(error)}. {advice}.") from None
    if not reply.bundle:
        raise (NotNow if reply.try_again else TreecastError)(printable(reply.refusal))
    # A service has another environment than this command.
    kept = yaml.safe_dump({"proxy": used.url}) if (used := egress.proxy_for(token.host)) else ""
    write_bundle(folder, replace(reply.bundle, settings=reply.bundle.settings + kept))


async def _exchange(token: Token, request: JoinRequest, egress: Egress) -> JoinReply:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE  # The token pins the very certificate.
    context.minimum_version = ssl.TLSVersion.TLSv1_3
    context.set_alpn_protocols([JOIN_PROTOCOL])
    sock = await egress.connect((token.host, token.port), CONNECT_SECONDS)
    reader, writer = await asyncio.open_connection(sock=sock, ssl=context, server_hostname=token.host)
    try:
        if fingerprint(writer.get_extra_info("ssl_object").getpeercert(binary_form=True)) != token.certificate:
            raise NotNow(
                f"The server at {show((token.host, token.port))} is not the coordinator that made this token. "
                "Nothing was sent to it. Check the address, or make a new token."
            )
        writer.write(framed(encode(request)))
        return decode(await read_message(reader, MAX_JOIN_BYTES), JoinReply)
    finally:
        writer.close()


async def join_when_possible(folder: Path, text: str) -> None:
    token, device, pause = Token.parse(text), default_id(), 1.0
    logged_at: dict[str, float] = {}
    while True:
        try:
            await join(folder, token, device)
        except NotNow as error:
            logged_at = {cause: time for cause, time in logged_at.items() if now() - time < REMINDER_SECONDS}
            if str(error) not in logged_at:
                logged_at[str(error)] = now()
                log.warning("%s This device keeps trying.", error)
        else:
            log.info("Joined as %s", device)
            return
        await asyncio.sleep(random.uniform(0.5, 1) * pause)
        pause = min(MAX_RETRY_SECONDS, 2 * pause)
