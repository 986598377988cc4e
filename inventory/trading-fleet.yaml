# yaml-language-server: $schema=killswitch.schema.json
# Bots in two regions behind bastions, each server with an order gateway.
version: 1
name: prod
# Levels 3 and 4 are refused until this holds what `killswitch pin` prints:
# pin_hash: "scrypt$..."
confirmation: SHUTDOWN PROD
timing: {grace: 2s, settle: 500ms, deadline: 10s}

ssh:
  user: ops
  sudo: true
  jump: [bastion1.example.com, bastion2.example.com] # Whichever answers.

servers:
  ny[01:04]:
    address: 10.1.0.[11:14]
    groups: [traders, new-york]
  ld[01:02]:
    address: ld[01:02].example.com
    groups: [traders, london]
    lease: 30s # Halts its own bots if it hears from no `killswitch serve` for this long.
  broker:
    address: broker.example.com
    port: 2222
    fence: # If it cannot be verified, power it off.
      run: ipmitool -H broker-bmc.example.com -U ops -f /etc/killswitch/bmc chassis power off
      verify: ipmitool -H broker-bmc.example.com -U ops -f /etc/killswitch/bmc chassis power status | grep -q off

daemons:
  btc-bot:
    servers: [traders]
    role: trading
    assets: [BTC-USD]
    systemd: btc-bot.service
  maker:
    servers: [ny01, ld01]
    role: trading
    assets: [BTC-USD, ETH-USD]
    gated: true # It calls check_trading, so an asset halt can leave its other market open.
    supervisor: "bots:maker"
  gateway:
    servers: [traders]
    role: service
    last: true # The bots need it to cancel their orders as they exit.
    grace: 5s
    process:
      match: '^/srv/gateway/bin/gateway( |$)'
      pidfile: /run/gateway.pid
      start: /srv/gateway/bin/start
  risk-feed:
    servers: [broker]
    role: service
    command: {stop: feedctl stop, status: feedctl status, start: feedctl start}
  watchdog:
    servers: all
    role: protected
    systemd: watchdog.service

registries:
  bots:
    server: broker
    sqlite: /var/lib/broker/registry.db
    keep: {name: [watchdog]}

env_files:
  - servers: [traders]
    path: /srv/bots/*/.env

venues:
  main:
    ccxt: kraken
    api_key: "${KRAKEN_KEY}"
    secret: "${KRAKEN_SECRET}"
    orders: keep-protective
