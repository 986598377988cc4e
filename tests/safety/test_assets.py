import pytest

from killswitch.assets import covers, overlap


@pytest.mark.parametrize(
    ("halted", "asset"),
    [
        ("BTC-USD", "btc/usd"),
        ("btc_usd", "BTCUSD"),
        ("BTC-USDT", "BTC/USDT:USDT"),
        ("BTC-*", "BTC/USDT:USDT"),
        ("BTC-*", "BTCUSD"),
        ("BTC*", "btc-eur"),
        ("*-USD", "ETH/USD"),
        ("*/USDT", "ETH/USDT:USDT"),
        ("*", "anything"),
        ("1000-PEPE-*", "1000PEPE/USDT"),
        ("1000PEPE-*", "1000-PEPE-USDT"),
    ],
)
def test_a_halt_covers_every_spelling_of_its_asset(halted, asset):
    assert covers(halted, asset)
    assert overlap(halted, asset)


@pytest.mark.parametrize(
    ("halted", "asset"),
    [
        ("BTC-USD", "BTC-USDT"),
        ("BTC-USD", "WBTC-USD"),
        ("BTC-*", "ETH-BTC"),
        ("ETH-*", "ETHFI-USD"),
        ("*-USD", "ETH-BUSD"),
        ("*-USD-*", "ETH-BUSD-PERP"),
        ("BTC/USDT:USDT", "BTC/USDT"),
        ("B?C-USD", "BTC-USD"),
    ],
)
def test_a_halt_covers_no_other_asset(halted, asset):
    assert not covers(halted, asset)


@pytest.mark.parametrize(
    ("halted", "traded", "expected"),
    [
        ("BTC-USD", "BTC-*", True),
        ("BTC/USDT:USDT", "BTC-USDT", True),
        ("BTC-*", "*-USD", True),
        ("BTC-*", "ETH-*", False),
        ("*-USD", "*-EUR", False),
        ("ETH-USD", "BTC-*", False),
    ],
)
def test_a_daemon_that_may_trade_the_asset_overlaps_it(halted, traded, expected):
    assert overlap(halted, traded) is expected


def test_a_pattern_full_of_stars_ends():
    assert not covers("*a" * 200 + "b", "a" * 400)


def test_a_pattern_of_pairs_meets_a_pattern_of_contracts_on_them():
    assert covers("*-USD", "BTC/USD:BTC")
    assert (overlap("*-USD", "*/USD:BTC"), overlap("*/USD:BTC", "*-USD")) == (True, True)
    assert (overlap("*-EUR", "*/USD:BTC"), overlap("*:USDT", "*:USDC")) == (False, False)


@pytest.mark.parametrize(
    ("one", "other", "expected"),
    [
        ("BTC-USD", "BTC-USDT", False),
        ("ETH-*", "ETHFI-USD", False),
        ("B*", "BTC-*", True),
        ("BTC*X", "B*X", True),
        ("*-USD", "*D", True),
        ("A*USD", "A*D", True),
    ],
)
def test_overlap_is_the_same_both_ways(one, other, expected):
    assert (overlap(one, other), overlap(other, one)) == (expected, expected)


def test_a_star_may_start_at_any_earlier_match():
    assert covers("*U*SD*", "USD-EU")
