import pytest
from hypothesis import given
from hypothesis import strategies as st

from coordinator.admin import mosquitto
from coordinator.settings import CoordinatorSettings
from edge_agent.settings import AgentSettings
from treecast_core.errors import TreecastError, UsageError
from treecast_core.system.settings import parse

AGENT = f"fleet: f\nsigning_key: {'0' * 64}\ncoordinator: host\n"


def agent(text, encoding="utf-8"):
    return parse((AGENT + text).encode(encoding), AgentSettings)


@pytest.mark.parametrize("name", ["007", "no", "1e3", "0x10", "2027-01-02", "1_000", "true", "null", "1.50"])
def test_an_id_stays_text(name):
    assert agent(f"id: {name}").id == name


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_files_as_editors_save_them_mean_the_same(encoding):
    typed = "id: a  # mine\r\nrelay_port: '7401'\r\n\r\nupload_limit_mbit:\r\nannounce: ~\r\n"

    assert agent(typed, encoding) == agent("id: a\nrelay_port: 7401")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("id: a\nrelay_prot: 1", "line 5: `relay_prot` is not a setting. Did you mean `relay_port`?"),
        ("id: a\nbroker:\n  Port: 1", "Did you mean `broker.port`?"),
        ("id: a\nrelay_port: high", "`relay_port` cannot be 'high'. Expected a whole number"),
        ("id: a\nrelay_port: 70000", "<= 65535"),
        ("id: a\nupload_limit_mbit: 1,5", "Expected a number"),
        ("id: a\nupload_limit_mbit: nan", "upload_limit_mbit"),
        ("id: a\nbroker: host", "takes indented keys"),
        ("id:\u00a0a\nrelay_port: 1", "Line 4 has a no-break space"),
        ("id: a\nid: b", "set twice"),
        ("", "`id` is missing"),
        ("id: a b", "not a valid device id"),
        ("id: a\nbroker:\n\tport: 1", "indent with spaces"),
        ("id: a\non_model: [run, {path}]", "Put quotes"),
        ("id: a\non_model: run 'x", "not a command"),
        ("id: a\nannounce: host:port", "HOST:PORT"),
        ("id: a\nformat: 2", "`format`"),
        ("id: " + "[" * 5000, "nest more than"),
        ("id: a\n#" + "x" * 70_000, "over the limit"),
    ],
    ids=lambda value: value[:24],
)
def test_a_mistake_is_named(text, message):
    with pytest.raises(UsageError) as error:
        agent(text)

    assert message in str(error.value)


@pytest.mark.parametrize(
    ("text", "address"),
    [
        ("pi.lan", ("pi.lan", 7)),
        ("pi:80", ("pi", 80)),
        ("2001:db8::1", ("2001:db8::1", 7)),
        ("'[::1]:80'", ("::1", 80)),
    ],
)
def test_announce_takes_names_and_both_kinds_of_address(text, address):
    assert agent(f"id: a\nannounce: {text}").announced(7) == address


@given(st.text("abf:- \n\t[]{}&*!#'\"|>?,%1", max_size=30))
def test_any_text_gives_settings_or_advice(text):
    try:
        assert parse(f"fleet: f\nhost: h\n{text}".encode(), CoordinatorSettings).fleet.startswith("f")
    except UsageError as error:
        assert str(error).endswith((".", "?"))


def test_mosquitto_files_follow_the_settings_until_they_are_edited(tmp_path):
    config = tmp_path / "mosquitto.conf"
    for port in (1111, 2222):
        mosquitto.write_files(
            tmp_path, parse(f"fleet: f\nhost: h\nbroker: {{port: {port}}}".encode(), CoordinatorSettings)
        )
        assert f"listener {port}" in config.read_text()
    config.write_text(edited := config.read_text() + "log_type all\n")

    mosquitto.write_files(tmp_path, CoordinatorSettings(fleet="f", host="h"))

    assert config.read_text() == edited


def test_a_missing_mosquitto_comes_with_the_way_to_get_it(monkeypatch):
    monkeypatch.setattr("shutil.which", lambda *_, **__: None)

    with pytest.raises(TreecastError, match="apt install mosquitto"):
        mosquitto.find_program()
