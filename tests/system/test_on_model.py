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
