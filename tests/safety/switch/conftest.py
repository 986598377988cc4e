import pytest

from killswitch import inventory
from killswitch.switch.context import Context

INVENTORY = """
name: prod
pin_hash: none
servers: {a: {}, b: {}, old: {retired: sold}}
daemons:
  bot: {servers: a, role: trading, process: {match: ^/srv/bot, start: /srv/start}}
  agent: {servers: a, role: agent, systemd: agent}
env_files: [{servers: a, path: /srv/.env}]
registries: {keys: {sqlite: keys.db}}
venues: {main: {ccxt: kraken, api_key: '${K}', secret: '${S}', orders: all}}
hooks:
  pause: {level: 1, run: 'true', undo: 'true'}
  freeze: {level: 3, run: 'true', undo: 'true'}
  page: {level: 2, run: 'true'}
"""


@pytest.fixture(scope="session")
def prod(tmp_path_factory):
    """An inventory for the pure modules. Nothing connects to its servers."""
    path = tmp_path_factory.mktemp("prod") / "killswitch.yaml"
    path.write_text(INVENTORY)
    return inventory.load(path)


@pytest.fixture
def context(prod):
    return Context(prod, journal=None, fleet=None)
