import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from treecast_core.errors import Untrusted, UsageError
from treecast_core.protocol import messages as m
from treecast_core.protocol.joining import JoinRequest, Token
from treecast_core.relay.wire import frames
from treecast_core.system.sockets import may_dial

DIGEST, SIGNED = b"d" * 32, m.Signed(b"payload", b"s" * 64)
MESSAGES = [
    m.RoundConfig("fleet", 1, 2, "name", 100, DIGEST, 8192, DIGEST, DIGEST),
    m.Place(
        DIGEST, 1, 1, DIGEST, (m.Route((m.Peer("a", (("host", 1),)),), (), 1),), (m.Coding(4, DIGEST, ((0, -3),)),)
    ),
    m.Status(
        b"i",
        True,
        held=(m.Held(1, DIGEST),),
        traffic=m.Traffic(5, True),
        positions=(m.Position("c", 1, 1, proof=m.Assignment(SIGNED, SIGNED)),),
    ),
    m.KeyMessage(DIGEST, (SIGNED,), SIGNED),
    m.ErrorReport(1, 2, m.Kind.BAD_CHUNK, 3, "a", "detail"),
    JoinRequest(b"secret", "a", b"request"),
]
FRAMES = [
    frames.Subscribe(1, SIGNED, b"\xff", 9),
    frames.Credit(1, 99),
    frames.Heartbeat(),
    frames.Chunk(1, 2, b"", b"data"),
    frames.Request(1, 2, b"\x01", b"\x02"),
    frames.News(1, b"\x03"),
    frames.Decline(1),
]


@st.composite
def damaged(draw, data):
    data = bytearray(data)
    for _ in range(draw(st.integers(1, 4))):
        at = draw(st.integers(0, len(data)))
        data[at : at + draw(st.integers(0, 3))] = draw(st.binary(max_size=3))
    return bytes(data)


@pytest.mark.parametrize("message", MESSAGES, ids=lambda message: type(message).__name__)
@given(data=st.data())
def test_a_damaged_message_is_refused_or_is_well_formed(message, data):
    assert m.decode(m.encode(message), type(message)) == message
    try:
        decoded = m.decode(data.draw(damaged(m.encode(message))), type(message))
    except Untrusted:
        return
    assert m.decode(m.encode(decoded), type(message)) == decoded


@given(st.lists(st.sampled_from(FRAMES), max_size=8), st.integers(1, 40))
def test_frames_survive_any_cutting_of_the_stream(sent, step):
    stream, reader = b"".join(map(frames.pack, sent)), frames.FrameReader()

    assert [frame for at in range(0, len(stream), step) for frame in reader.feed(stream[at : at + step])] == sent


@given(damaged(b"".join(map(frames.pack, FRAMES))))
def test_a_damaged_stream_gives_frames_or_one_refusal(stream):
    try:
        assert all(isinstance(frame, frames.Frame) for frame in frames.FrameReader().feed(stream))
    except Untrusted as error:
        assert "frame" in str(error)


def test_limits_are_checked_before_anything_is_read():
    with pytest.raises(Untrusted, match="over the limit"):
        list(frames.FrameReader().feed((frames.MAX_CONTROL_FRAME + 1).to_bytes(4)))
    with pytest.raises(Untrusted, match="over the limit"):
        m.decode(bytes(m.MAX_MESSAGE_BYTES + 1), m.Status)
    with pytest.raises(Untrusted, match="malformed"):
        m.decode(b"\x01\x93\xc4\x00\xc4\x40" + bytes(64) + b"\x91" * 200_000, m.Signed)


@pytest.mark.parametrize("name", ["", "..", "../x", "a/b", "a\0", "line\nbreak", "é" * 128])
def test_a_config_cannot_name_a_path(name):
    fields = msgspec.to_builtins(MESSAGES[0], builtin_types=[bytes])

    with pytest.raises(Untrusted):
        m.decode(m.encode([name if field == "name" else field for field in fields]), m.RoundConfig)


@given(st.text(max_size=60))
def test_any_text_but_a_token_gets_advice(text):
    with pytest.raises(UsageError, match="treecast token"):
        Token.parse(text)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    "form",
    [" {}\r\n{}\n", '"{}{}"', "'{}{}'", "\u201c{}{}\u201d", "> {}\n> {}", "sudo treecast-agent join {}\\\n  {}"],
)
def test_a_token_survives_being_pasted_and_saved(form, encoding):
    text = str(token := Token("host", 1, DIGEST, b"secret"))

    assert Token.parse(form.format(text[:30], text[30:]).encode(encoding).decode(errors="replace")) == token


@pytest.mark.parametrize(
    "host", ["169.254.1.1", "::ffff:169.254.1.1", "fe80::1", "0.0.0.0", "224.0.0.1", "127.0.0.1", "::1"]
)
def test_claimed_addresses_that_are_never_dialled(host):
    assert not may_dial(host, loopback=False)
    assert may_dial("192.0.2.1", loopback=False)
