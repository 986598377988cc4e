#!/bin/sh
# Switches /srv/bots/current to a release and restarts the bot, unless its trading is halted.
set -eu
release=${1:?usage: deploy.sh RELEASE}

# Name the bot's assets. Without them, an asset halt does not count.
may_trade() { killswitch-gate trading BTC-USD; }

may_trade
ln -sfn "releases/$release" /srv/bots/current

# A real deploy takes minutes, and a halt may have come meanwhile.
may_trade
/srv/bots/restart
