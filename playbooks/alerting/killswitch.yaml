# An inventory for the senders in this folder. Copy `serve` and `alerts` into your own.
version: 1
name: prod
pin_hash: none
registries: none

servers:
  desk: {local: true}

daemons:
  btc-bot: {servers: desk, role: trading, assets: [BTC-USD], process: {match: "^/srv/bots/btc-bot( |$)"}}

serve: {listen: "127.0.0.1:8710"}

alerts:
  sources:
    prom: {kind: alertmanager, secret: "${PROM_HOOK}"}
    datadog: {kind: generic, secret: "${DATADOG_HOOK}"}
  rules:
    - {name: asset, match: {killswitch: asset}, halt: asset, asset_label: symbol}
    # This also takes an asset alert that lacks its symbol.
    - {name: trading, match: {killswitch: [asset, trading]}, halt: trading}
