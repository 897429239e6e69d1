"""Reads YAML settings into typed structs. Every scalar starts as text, so `007` and `no` stay what they look like."""

import ipaddress
import re
from pathlib import Path
from typing import Annotated, Literal, TypeVar

import msgspec
import yaml
from msgspec import Meta

from treecast_core.errors import UsageError, reason
from treecast_core.protocol.messages import Port
from treecast_core.protocol.names import BROKER_PORT

MAX_SETTINGS_BYTES = 64 << 10
MAX_NESTING = 8
NO_BREAK_SPACE = "\u00a0".encode()
HOSTED_PUBLISH_RATE = 100  # AWS IoT discards what one connection publishes beyond this in a second.
PAYLOAD_SHARE = 0.96  # The rest of a limit goes to TLS, TCP and IP headers.

Mbit = Annotated[float, Meta(ge=0.01, le=1e6)]
PortOrOff = Annotated[int, Meta(ge=0, le=65535)]


class Settings(msgspec.Struct, kw_only=True, frozen=True):
    pass


class BrokerSettings(Settings, frozen=True):
    host: str | list[str] = ""  # Empty: the Mosquitto beside the coordinator.
    port: Port = BROKER_PORT
    ca_file: str = ""
    username: str = ""
    password: str = ""
    protocol: Literal["5", "3.1.1"] = "5"
    publish_rate: Annotated[int, Meta(ge=0, le=1_000_000)] | None = None

    def __post_init__(self) -> None:
        for host in self.hosts:
            check_host(host, "broker.host")

    @property
    def hosts(self) -> list[str]:
        return self.host if isinstance(self.host, list) else [self.host] if self.host else []

    @property
    def publishes_per_second(self) -> int:
        """0 means no limit, which suits the Mosquitto beside the coordinator."""
        if self.publish_rate is None:
            return HOSTED_PUBLISH_RATE if self.hosts else 0
        return self.publish_rate


def check_host(host: str, key: str) -> None:
    try:
        ipaddress.ip_address(host)
    except ValueError:
        if len(host) > 253 or not re.fullmatch(r"([\w-]{1,63}\.)*(?!\d+\.?$)[\w-]{1,63}\.?", host, re.ASCII):
            raise UsageError(
                f"{key} must be a host name or an IP address, with no port or scheme, not {host!r}."
            ) from None


def payload_rate(limit_mbit: float | None) -> int:
    """A limit in bytes of payload a second; 0 means none."""
    return int((limit_mbit or 0) * 1e6 / 8 * PAYLOAD_SHARE)


S = TypeVar("S", bound=Settings)


def load(path: Path, kind: type[S], if_missing: str) -> S:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_SETTINGS_BYTES + 1)
    except (FileNotFoundError, NotADirectoryError):
        raise UsageError(f"There is no {path}. {if_missing}") from None
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {reason(error)}. Run as its owner, or with sudo.") from None
    try:
        return parse(data, kind)
    except UsageError as error:
        raise UsageError(f"{path}: {error}") from None


def parse(data: bytes, kind: type[S]) -> S:
    if len(data) > MAX_SETTINGS_BYTES:
        raise UsageError(f"the file is over the limit of {MAX_SETTINGS_BYTES} bytes. Is it the right one?")
    try:
        _check_shape(data)
        root = yaml.compose(data, yaml.SafeLoader)
    except yaml.reader.ReaderError as error:
        raise UsageError(f"byte {error.position} is not plain UTF-8 text. Save the file as UTF-8.") from None
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        advice = "Write `key: value`, and indent with spaces."
        if pasted := [number for number, text in enumerate(data.splitlines(), 1) if NO_BREAK_SPACE in text]:
            advice = f"Line {pasted[0]} has a no-break space, as text copied from a page may. Type a plain space."
        raise UsageError(f"line {line} is not valid YAML ({error.problem}). {advice}") from None
    if not isinstance(root, yaml.MappingNode):
        raise UsageError("expected lines of the form `key: value`.")
    return _struct(root, kind, "")


def _check_shape(data: bytes) -> None:
    depth = 0
    for event in yaml.parse(data, yaml.SafeLoader):
        depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
        if depth > MAX_NESTING:
            raise UsageError(f"the settings nest more than {MAX_NESTING} levels deep. Flatten them.")


def _struct(node: yaml.MappingNode, kind: type[S], prefix: str) -> S:
    fields = {field.name: field for field in msgspec.structs.fields(kind)}
    values: dict[str, object] = {}
    seen = set()
    for key_node, value in node.value:
        key = key_node.value if isinstance(key_node, yaml.ScalarNode) else "?"
        where = f"line {key_node.start_mark.line + 1}: `{prefix}{key[:60]}`"
        if key not in fields:
            import difflib  # Only now: a running agent has no use for it.

            nearest = difflib.get_close_matches(key[:60].lower(), fields, n=1, cutoff=0)[0]
            raise UsageError(f"{where} is not a setting. Did you mean `{prefix}{nearest}`?")
        if key in seen:
            raise UsageError(f"{where} is set twice. Keep one.")
        seen.add(key)
        if not value.tag.endswith(":null") or (fields[key].required and value.value):  # `null` can be an id.
            values[key] = _value(value, fields[key].type, where, f"{prefix}{key}.")
    for name, field in fields.items():
        if field.required and name not in values:
            raise UsageError(f"`{prefix}{name}` is missing. Add it.")
    return kind(**values)


def _value(node: yaml.Node, kind: type, where: str, prefix: str) -> object:
    if isinstance(kind, type) and issubclass(kind, Settings):
        if isinstance(node, yaml.MappingNode):
            return _struct(node, kind, prefix)
        raise UsageError(f"{where} takes indented keys, such as `{prefix}{kind.__struct_fields__[0]}`.")
    items = node.value if isinstance(node, yaml.SequenceNode) else [node]
    if not all(isinstance(item, yaml.ScalarNode) for item in items):
        raise UsageError(f"{where} takes plain values. Put quotes around text with braces or colons.")
    text = [item.value for item in items] if isinstance(node, yaml.SequenceNode) else node.value
    try:
        return msgspec.convert(text, kind, strict=False)
    except msgspec.ValidationError as error:
        expected = str(error).split(", got")[0].replace(" | null", "").replace("`", "")
        for jargon, words in (("int", "a whole number"), ("float", "a number"), ("str", "text")):
            expected = re.sub(rf"\b{jargon}\b", words, expected)
        shown = "that" if re.search("password|proxy", prefix) else repr(str(text)[:60])
        raise UsageError(f"{where} cannot be {shown}. {expected}.") from None


def dump(chosen: Settings) -> str:
    """Every setting, so that the file shows what there is to change."""
    return yaml.safe_dump(msgspec.to_builtins(chosen), sort_keys=False)
