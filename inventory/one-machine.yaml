# yaml-language-server: $schema=killswitch.schema.json
# A bot and an agent on the machine where killswitch runs. No SSH and no root.
version: 1
name: desk
pin_hash: none # Replace with what `killswitch pin` prints.

servers:
  desk:
    local: true
    dir: /home/ana/.local/share/killswitch # The default, /var/lib/killswitch, needs root.

daemons:
  grid-bot:
    servers: desk
    role: trading
    assets: [BTC-USD]
    process:
      match: '^/home/ana/bots/\.venv/bin/python[0-9.]* grid\.py( |$)'
      start: /home/ana/bots/.venv/bin/python grid.py
  researcher:
    servers: desk
    role: agent
    grace: 5s
    systemd: {unit: researcher.service, user: ana}
  backup:
    servers: desk
    role: protected
    systemd: {unit: backup.service, user: ana}

registries: none

env_files:
  - {servers: desk, path: /home/ana/bots/.env}
