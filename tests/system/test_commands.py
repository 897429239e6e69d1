"""The user's command, run as a child and through the command service."""

import asyncio
import resource
import socket
import subprocess
import sys
import threading
import time
from contextlib import suppress

import psutil
import pytest

from edge_agent.service import runner
from edge_agent.service.runner import run_command
from tests.harness.processes import descendants


@pytest.fixture(params=["child", "service"])
def either_way(request, tmp_path, monkeypatch):
    """For the service, a thread does what systemd does with the socket."""
    if request.param == "child":
        yield
        return

    def accept():
        with suppress(OSError), listener.accept()[0] as connection:
            process = subprocess.Popen([sys.executable, "-m", "edge_agent", "serve-command"], stdin=connection)
            connection.close()
            process.wait()

    with socket.create_server(path := str(tmp_path / "s"), family=socket.AF_UNIX) as listener:
        monkeypatch.setenv(runner.SOCKET_VARIABLE, path)
        (thread := threading.Thread(target=accept, daemon=True)).start()
        yield
        thread.join(10)
        assert not thread.is_alive()


def shell(script):
    return asyncio.run(asyncio.wait_for(run_command(["sh", "-c", script], {"WORD": "shape"}), 20))


@pytest.mark.parametrize(
    ("script", "failure"),
    [
        ("echo fine", ""),
        ("exit 1", "sh ended with status 1"),
        (
            r"echo one; printf '\033[31mbad\r\n%s\377\n' $WORD >&2; exit 3",
            "sh ended with status 3: one bad shape\ufffd",
        ),
    ],
)
def test_a_failure_ends_with_the_output_on_one_line(either_way, script, failure):
    assert shell(script) == failure


def test_the_output_reaches_the_log_and_a_background_child_delays_nothing(either_way, tmp_path, capfd):
    failure = shell(f"sleep 60 & echo $! > {tmp_path}/pid; echo early; seq 5000; echo last words; exit 1")
    psutil.Process(int((tmp_path / "pid").read_text())).kill()

    assert failure.startswith("sh ended with status 1: ...")
    assert (len(failure), failure[-15:]) == (240, "5000 last words")
    assert {"early", "1", "last words"} <= set(capfd.readouterr().err.splitlines())


def test_a_flood_of_output_takes_no_memory(monkeypatch):
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    with open("/dev/null", "w") as nowhere:
        monkeypatch.setattr(sys, "stderr", nowhere)
        assert shell("head -c 500000000 /dev/zero; echo end; exit 1").endswith("end")
    assert resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before < 50_000


def test_a_missing_program_is_named(either_way):
    failure = asyncio.run(run_command(["/none" * 100 + "/train"], {}))

    assert failure.endswith("/train: No such file or directory")
    assert len(failure) <= 240


def test_cancelling_stops_the_command_before_it_returns(either_way, tmp_path):
    started, stopped = tmp_path / "started", tmp_path / "stopped"
    script = f"trap 'sleep 0.2; touch {stopped}; exit' TERM; touch {started}; while :; do sleep 0.05; done"

    async def cancel():
        task = asyncio.create_task(run_command(["sh", "-c", script], {}))
        while not started.exists():
            await asyncio.sleep(0.01)
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task
        assert stopped.exists()

    asyncio.run(cancel())


def test_a_command_that_ignores_the_request_to_stop_is_killed(monkeypatch):
    monkeypatch.setattr(runner, "STOP_SECONDS", 0.1)
    began = time.monotonic()

    with pytest.raises(TimeoutError):
        asyncio.run(asyncio.wait_for(run_command(["sh", "-c", "trap '' TERM; exec sleep 31"], {}), 0.3))

    assert time.monotonic() - began < 20
    assert "sleep" not in descendants(psutil.Process()).values()


def test_without_its_service_the_command_does_not_run_beside_the_key(tmp_path, monkeypatch):
    monkeypatch.setenv(runner.SOCKET_VARIABLE, str(tmp_path / "gone"))

    assert "`treecast-agent install` again" in shell(f"touch {tmp_path}/ran")
    assert not (tmp_path / "ran").exists()
