#!/bin/sh
# As root on Debian, install whatever the machine lacks of debian-packages.txt and the arguments.
set -eu

if ! command -v apt-get >/dev/null || [ "$(id -u)" != 0 ]; then
    echo "Not root on Debian: tests that need a system package or a fleet will be skipped by name."
    exit 0
fi

wanted="$* $(sed 's/#.*//' "$(dirname "$0")/debian-packages.txt")"
set --
for package in $wanted; do
    [ "$(dpkg-query -W -f '${db:Status-Status}' "$package" 2>/dev/null)" = installed ] || set -- "$@" "$package"
done
[ $# -gt 0 ] || exit 0

# Debian starts a service as it installs it, unless this file says no.
policy=/usr/sbin/policy-rc.d
restore_policy() {
    rm -f "$policy"
    [ ! -e "$policy.before-killswitch" ] || mv "$policy.before-killswitch" "$policy"
}
[ ! -e "$policy" ] || mv -n "$policy" "$policy.before-killswitch"
trap restore_policy EXIT
trap 'exit 1' HUP INT TERM
printf '#!/bin/sh\nexit 101\n' >"$policy"
chmod 755 "$policy"

echo "Installing $*"
apt-get update -qq
DEBIAN_FRONTEND=noninteractive apt-get install -qq --yes --no-install-recommends "$@"
