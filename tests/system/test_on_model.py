import sys

from tests.harness import until

SCRIPT = """
import os, pathlib, sys, time
log, hold = pathlib.Path(sys.argv[1], "ran"), pathlib.Path(sys.argv[1], "hold")
with log.open("a") as file:
    print(os.environ["TREECAST_ROUND"], pathlib.Path(sys.argv[2]).read_text(), file=file)
while hold.exists():
    time.sleep(0.02)
sys.exit(pathlib.Path(sys.argv[2]).read_text() == "bad")
"""


def test_the_command_runs_once_for_each_model_again_after_a_crash_and_its_failure_is_reported(make_fleet):
    fleet = make_fleet(1, start=False)
    fleet.configure("d1", on_model=[sys.executable, "-c", SCRIPT, str(fleet.home), "{path}"])
    ran, hold = fleet.home / "ran", fleet.home / "hold"
    ran.touch()
    hold.touch()

    fleet.start().send(b"one", name="; touch pwned {round} $(x)")
    until(ran.read_text)
    fleet.kill("d1")
    hold.unlink()
    fleet.start_agent("d1")
    until(lambda: ran.read_text() == "1 one\n1 one\n")
    fleet.wait_online().send(b"bad")
    (error,) = until(lambda: fleet.errors("command"))
    assert (error.round, error.detail.endswith("status 1")) == (2, True)
    fleet.processes["d1"].terminate()
    fleet.processes["d1"].wait()
    fleet.start_agent("d1")
    fleet.coordinator.publish(b"three")

    until(lambda: "three" in ran.read_text())
    assert ran.read_text() == "1 one\n1 one\n2 bad\n3 three\n"


def test_a_command_that_fails_or_keeps_models_waiting_is_named_with_its_last_words(make_fleet):
    fleet = make_fleet(1, start=False)
    script = 'echo "training on $(cat "$1")"; while grep -q slow "$1" && test -e "$0"; do sleep 0.05; done; '
    script += '! grep -q bad "$1"'
    (hold := fleet.home / "hold").touch()
    fleet.configure("d1", on_model=["sh", "-c", script, str(hold), "{path}"])

    def is_shown(*parts):
        until(lambda: all(part in fleet.cli("status").stdout for part in parts))
        checked = fleet.agent_cli("check", "d1", status=1).stdout
        return all(part in checked for part in parts) and checked.count("FAIL") == 1

    fleet.start().send(b"slow")
    fleet.send(b"bad")
    assert is_shown("round 2 waits", "training on slow")
    hold.unlink()
    assert is_shown("on_model failed", "status 1: training on bad")
    fleet.send(b"good")
    until(lambda: fleet.device("d1").problem is None)
    fleet.agent_cli("check", "d1")
