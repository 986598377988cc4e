"""The real cron and atd on a server, with a spool of its own."""

from tests.fleet.processes import wait_until

_SPOOL = """
mountpoint -q /var/spool && exit
mount -t tmpfs -o mode=755 tmpfs /var/spool
mount -t tmpfs -o mode=755 tmpfs /etc/cron.d
mount -t tmpfs tmpfs /dev/shm
: >/etc/crontab
install -d -m 1730 -g crontab /var/spool/cron/crontabs
install -d -m 1770 -o daemon -g daemon /var/spool/cron/atjobs /var/spool/cron/atspool
install -m 600 -o daemon -g daemon /dev/null /var/spool/cron/atjobs/.SEQ
"""


def make_spool(server):
    server.run(_SPOOL)


def set_crontab(server, user, text):
    make_spool(server)
    server.run(["crontab", "-u", user, "-"], input=text)


def crontab(server, user):
    return server.run(["crontab", "-u", user, "-l"], check=False).stdout


def start_cron(server, speed=1):
    """cron looks at its tables once a minute. With a speed, libfaketime shortens that for cron alone."""
    make_spool(server)
    server.run("rm -f /run/crond.reboot")
    clock = ["faketime", "-f", f"+0 x{speed}"] if speed != 1 else []
    server.spawn([*clock, "cron", "-f", "-L", "0"])
    wait_until(server.path("/run/crond.pid").exists, "cron")
