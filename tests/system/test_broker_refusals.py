"""The real client, against a broker that says what the test tells it to."""

import asyncio
import ssl
from contextlib import asynccontextmanager

import pytest

from coordinator import settings
from tests.harness import Fleet
from treecast_core.protocol.mqtt import MqttBroker, Session


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    with Fleet(tmp_path_factory.mktemp("refusals"), 0) as fleet:
        yield fleet


def packet(first_byte, body):
    return bytes([first_byte, len(body)]) + body


def saying(text):
    """MQTT 5 properties that hold one reason string."""
    return bytes([3 + len(text), 0x1F, 0, len(text)]) + text


class Script:
    def __init__(self, client, reader, writer):
        self.client, self.reader, self.send = client, reader, writer.write

    async def read(self):
        _, length = await self.reader.readexactly(2)
        return await self.reader.readexactly(length)

    async def accept(self):
        await self.read()
        self.send(packet(0x20, bytes(3)))
        self.send(packet(0x90, (await self.read())[:2] + bytes(2)))
        await eventually(lambda: self.client.connected)

    async def answer_publish(self, verdict):
        body = await self.read()
        self.send(packet(0x40, body[2 + body[1] :][:2] + verdict))
        return body


class Deaf:
    def on_connect(self):
        pass


async def eventually(condition):
    while not condition():
        await asyncio.sleep(0.005)


@asynccontextmanager
async def scripted(fleet):
    chosen, accepted = fleet.settings.broker, asyncio.Queue()
    tls = settings.credentials(fleet.folder, "broker").join_context()
    client = MqttBroker(
        "plant", chosen, lambda: ["127.0.0.1"], settings.credentials(fleet.folder).broker_context(chosen)
    )
    server = await asyncio.start_server(lambda *pair: accepted.put_nowait(pair), "127.0.0.1", chosen.port, ssl=tls)
    running = asyncio.create_task(client.run(Session("pi-1", ["key"]), Deaf()))
    try:
        async with asyncio.timeout(20):
            reader, writer = await accepted.get()
            yield Script(client, reader, writer)
    finally:
        running.cancel()
        server.close()


async def refuse_connection(script):
    assert (await script.read()).endswith(b"\0\x0aplant:pi-1")
    script.send(packet(0x20, b"\0\x97" + saying(b"free tier")))


async def refuse_subscription(script):
    await script.read()
    script.send(packet(0x20, bytes(3)))
    script.send(packet(0x90, (await script.read())[:2] + saying(b"50 at most") + b"\x97"))


async def refuse_publish(script):
    await script.accept()
    script.client.publish("topic", b"", retain=True)
    await script.answer_publish(b"\x87" + saying(b"policy\xe2\x80\xae 7"))


def after_accepting(data):
    async def act(script):
        await script.accept()
        script.send(data)

    return act


@pytest.mark.parametrize(
    ("act", "words"),
    [
        (refuse_connection, "refused us (Quota exceeded: free tier); raise the account's quota"),
        (refuse_subscription, "read key (Quota exceeded: 50 at most); raise the account's quota"),
        (refuse_publish, "(Not authorized: policy? 7); check its ACL"),
        (after_accepting(packet(0xE0, b"\x8e")), "(Session taken over); another client has this client id"),
        (after_accepting(packet(0xE0, b"\x95" + saying(b"128 kB"))), "(Packet too large: 128 kB); let it accept"),
        (after_accepting(packet(0xE0, b"\x96\0")), "(Message rate too high); lower broker.publish_rate"),
        (after_accepting(b"\x30\xff\xff\xff\x7f"), "it sent an oversized packet"),
    ],
    ids=["connack", "suback", "puback", "takeover", "size", "rate", "oversized"],
)
def test_a_refusal_gives_the_brokers_reason_and_the_next_step(fleet, act, words):
    async def main():
        async with scripted(fleet) as script:
            await act(script)
            await eventually(lambda: script.client.problem not in ("", "not connected to the broker yet"))
            return script.client.problem

    assert words in asyncio.run(main())


def test_a_publish_that_is_over_the_quota_is_sent_again(fleet):
    async def main():
        async with scripted(fleet) as script:
            await script.accept()
            script.client.publish("topic", b"config", retain=True)

            await script.answer_publish(b"\x97")
            await eventually(lambda: "Quota exceeded" in script.client.problem)
            assert script.client.backlog == 1

            assert (await script.answer_publish(b"")).endswith(b"config")
            await eventually(lambda: not script.client.problem)
            assert script.client.backlog == 0

    asyncio.run(main())


def test_a_tls_alert_is_named(make_fleet):
    fleet, other = make_fleet(0, start=False), make_fleet(0, start=False, name="other")
    fleet.broker.start()
    tls = settings.credentials(other.folder).broker_context(other.settings.broker)
    tls.check_hostname, tls.verify_mode = False, ssl.CERT_NONE

    async def main():
        client = MqttBroker("other", fleet.settings.broker, lambda: ["127.0.0.1"], tls)
        running = asyncio.create_task(client.run(Session("pi-1", ["key"]), Deaf()))
        await asyncio.wait_for(eventually(lambda: "cannot connect" in client.problem), 20)
        running.cancel()
        return client.problem

    assert "refuses our certificate (tlsv1 alert" in asyncio.run(main())
