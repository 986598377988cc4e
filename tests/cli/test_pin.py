import pytest

from killswitch.switch.guards import verify_pin
from tests.cli.desk import PIN


def test_the_hash_is_alone_on_stdout_and_opens_a_halt(desk, monkeypatch):
    monkeypatch.setenv("KILLSWITCH_PIN", "another pin")

    desk.write(pin_hash=desk.run("pin").expect(0).stdout.removesuffix("\n"))

    desk.run("halt", "agents").expect(0)
    assert "scout" not in desk.running()
    assert verify_pin("another pin", desk.run("pin", "--json").expect(0).json["pin_hash"])


@pytest.mark.parametrize(("given", "cause"), [("", "no terminal"), ("1", "too short")])
def test_without_a_usable_pin_nothing_is_printed(desk, monkeypatch, given, cause):
    monkeypatch.setenv("KILLSWITCH_PIN", given)

    run = desk.run("pin").expect(2)

    assert run.stdout == ""
    assert cause in run.stderr


@pytest.mark.parametrize(("again", "code"), [(PIN, 0), (PIN + "0", 2)])
def test_a_typed_pin_is_hidden_and_asked_twice(desk, again, code):
    terminal = desk.terminal("pin")
    terminal.expect("New PIN: ")
    terminal.sendline(PIN)
    terminal.expect("Again: ")
    terminal.sendline(again)

    assert terminal.finish() == code
    assert not any(PIN in row for row in terminal.rows()[:-1])
    assert terminal.rows()[-1].startswith("scrypt$") == (code == 0)


@pytest.mark.usefixtures("with_pin")
def test_a_hash_that_could_not_be_saved_is_an_error(desk):
    with open("/dev/full", "w") as full:
        assert desk.spawn("pin", stdout=full).wait(60) == 1
