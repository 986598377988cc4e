import contextlib
import os
import resource
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from killswitch.gate import StopInterrupt, check_agents, check_trading, halts
from killswitch.gate.command import main
from tests.safety.gate.world import descriptors_on, python, record, server_dir


def test_trading_checks_from_many_threads_hold_one_descriptor(folder):
    assert descriptors_on(folder) == []
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(check_trading, ["BTC-USD"] * 200))
    (held,) = descriptors_on(folder)
    assert not os.get_inheritable(held)


def test_a_refused_check_is_evidence_too(folder):
    record(1, "BTC-USD")
    with pytest.raises(StopInterrupt):
        check_trading("BTC-USD")
    assert descriptors_on(folder)


def test_checks_that_an_asset_halt_would_not_refuse_are_no_evidence(folder, protocol):
    check_trading()
    check_agents()
    protocol.pre_tool_check("s")
    assert main(["trading", "BTC-USD"]) == 0
    assert descriptors_on(folder) == []


def test_evidence_goes_when_the_halts_can_no_longer_be_listed(folder):
    check_trading("BTC-USD")
    (folder / "halts").rmdir()
    (folder / "halts").touch()
    with pytest.raises(StopInterrupt):
        check_trading("BTC-USD")
    assert descriptors_on(folder) == []


def test_evidence_follows_a_default_folder_that_comes_and_goes(monkeypatch, tmp_path):
    default = tmp_path / "default"
    monkeypatch.delenv("KILLSWITCH_DIR")
    monkeypatch.setattr(halts, "DEFAULT_DIR", str(default))
    check_trading("BTC-USD")
    default.mkdir()
    check_trading("BTC-USD")
    assert descriptors_on(default)
    moved = default.rename(tmp_path / "moved")
    check_trading("BTC-USD")
    assert descriptors_on(moved) == []


def test_a_replaced_folder_hides_no_record_and_takes_the_evidence(folder, tmp_path):
    check_trading("BTC-USD")
    old = shutil.move(folder, tmp_path / "old")
    record(1, "BTC-USD")
    with pytest.raises(StopInterrupt):
        check_trading("BTC-USD")
    assert (len(descriptors_on(folder)), descriptors_on(old)) == (1, [])


def test_a_bot_that_turns_to_another_folder_gives_up_the_first(folder, tmp_path, monkeypatch):
    check_trading("BTC-USD")
    monkeypatch.setenv("KILLSWITCH_DIR", str(tmp_path / "other"))
    server_dir()
    check_trading("BTC-USD")
    assert descriptors_on(folder) == []


def test_a_descriptor_number_that_the_bot_reused_is_left_alone(folder, tmp_path):
    check_trading("BTC-USD")
    (held,) = descriptors_on(folder)
    with open(tmp_path / "orders", "wb") as orders:
        os.dup2(orders.fileno(), held)
    check_trading("BTC-USD")
    os.write(held, b"still mine")
    os.close(held)
    assert (tmp_path / "orders").read_text() == "still mine"
    assert len(descriptors_on(folder)) == 1


def test_a_daemon_that_closes_everything_gets_its_standard_streams_back(folder, tmp_path):
    source = """
        import os, sys
        from killswitch.gate import check_trading
        from tests.safety.gate.world import descriptors_on
        check_trading("BTC-USD")
        os.closerange(0, 1024)
        check_trading("BTC-USD")
        streams = [os.open(sys.argv[2], os.O_WRONLY | os.O_CREAT) for _ in range(3)]
        print(streams, descriptors_on(sys.argv[1]))
    """
    python(source, folder, tmp_path / "out")
    assert (tmp_path / "out").read_text() == "[0, 1, 2] [3]\n"


def test_a_forked_child_has_evidence_only_after_a_check_of_its_own(folder):
    source = """
        import os, sys
        from killswitch.gate import check_trading
        from tests.safety.gate.world import descriptors_on
        def show():
            print(len(descriptors_on(sys.argv[1])), flush=True)
        check_trading("BTC-USD")
        if os.fork():
            os.wait()
        else:
            show()
            check_trading("BTC-USD")
        show()
    """
    assert python(source, folder).split() == ["0", "1", "1"]


@contextlib.contextmanager
def one_descriptor_left():
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    os.close(lowest := os.open(os.devnull, os.O_RDONLY))
    resource.setrlimit(resource.RLIMIT_NOFILE, (lowest + 1, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def test_a_bot_short_of_descriptors_trades_on_and_takes_evidence_later(folder):
    with one_descriptor_left():
        check_trading("BTC-USD")
    assert descriptors_on(folder) == []
    check_trading("BTC-USD")
    assert descriptors_on(folder)
