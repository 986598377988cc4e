import shutil


def test_an_empty_log_says_so(desk):
    assert "No entries." in desk.run("log").expect(0).stdout
    assert "No entry names the halt x." in desk.run("log", "--halt", "x").expect(0).stdout


def test_the_log_shows_halts_and_refusals_with_their_text_escaped(desk):
    first = desk.run("halt", "asset", "BTC-USD", "--reason", "bad\nfeed", "--json").expect(0).json["halt_id"]
    desk.run("halt", "agents").expect(3)

    screen = desk.run("log").expect(0).stdout

    assert screen.index("reason bad\\nfeed") < screen.index("PIN")
    assert "feed" not in desk.run("log", "-n", 1).stdout
    assert {entry["halt_id"] for entry in desk.run("log", "--halt", first, "--json").json["entries"]} == {
        first
    }


def test_the_fleet_log_needs_nothing_of_the_controller_that_halted(desk, tmp_path, monkeypatch):
    monkeypatch.setenv("KILLSWITCH_STATE_DIR", str(tmp_path / "state"))
    desk.run("halt", "trading", "--reason", "bad feed").expect(0)
    shutil.rmtree(tmp_path / "state")

    screen = desk.run("log", "--fleet").expect(0).stdout

    assert "bad feed" in screen
    assert "btc" in screen
    assert len(desk.run("log", "--fleet", "-n", 1, "--json").json["entries"]) == 1


def test_a_timeline_that_lacks_a_server_says_so(desk):
    desk.add_server("far")

    assert desk.run("log", "--fleet").expect(1).stdout.endswith("LOG INCOMPLETE: far\n")
