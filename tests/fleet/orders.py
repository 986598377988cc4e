"""A venue on loopback that only counts, and a bot that sends it an order every 10 ms."""

import collections
import os
import selectors
import socket
import threading
import time

_BOT = """\
#!/usr/bin/perl
use Socket;
$SIG{PIPE} = 'IGNORE';
$SIG{TERM} = 'HABIT';
while (1) {
    socket my $venue, AF_INET, SOCK_STREAM, 0;
    setsockopt $venue, 6, 1, 1;
    my $up = connect $venue, pack_sockaddr_in(PORT, INADDR_LOOPBACK);
    select undef, undef, undef, 0.01 while $up and syswrite $venue, "NAME $$ $ENV{MODE}\\n";
    select undef, undef, undef, 0.01;
}
"""


class OrderCounter:
    """`orders` has, for each bot's name, the time, pid and MODE variable of each of its orders."""

    def __init__(self):
        self._listener = socket.create_server(("127.0.0.1", 0), backlog=1000)
        self._selector = selectors.DefaultSelector()
        self._selector.register(self._listener, selectors.EVENT_READ)
        self._open = True
        self._thread = threading.Thread(target=self._serve, daemon=True)
        self.orders = collections.defaultdict(list)

    def __enter__(self):
        self._thread.start()
        return self

    def __exit__(self, *_):
        self._open = False
        self._thread.join()
        for key in self._selector.get_map().values():
            key.fileobj.close()
        self._selector.close()

    def bot(self, server, name, user="root", stubborn=True):
        """Install /srv/NAME/bot, which ignores TERM if stubborn. Returns its command and its pattern."""
        text = _BOT.replace("PORT", str(self._listener.getsockname()[1])).replace("NAME", name)
        text = text.replace("HABIT", "IGNORE" if stubborn else "DEFAULT")
        os.chown(server.write(f"/srv/{name}/bot", text, mode=0o755).parent, *[server.uids[user]] * 2)
        return f"/srv/{name}/bot", f"^/usr/bin/perl /srv/{name}/bot$"

    def since(self, name, moment):
        return [order for order in self.orders[name] if order[0] > moment]

    def _serve(self):
        while self._open:
            for key, _ in self._selector.select(0.05):
                if key.fileobj is self._listener:
                    self._selector.register(self._listener.accept()[0], selectors.EVENT_READ, bytearray())
                else:
                    self._read(key.fileobj, key.data)

    def _read(self, connection, unread):
        try:
            chunk = connection.recv(65536)
        except OSError:
            chunk = b""
        if not chunk:
            self._selector.unregister(connection)
            connection.close()
        *lines, unread[:] = (unread + chunk).split(b"\n")
        for name, pid, mode in (line.decode().split(" ") for line in lines):
            self.orders[name].append((time.monotonic(), pid, mode))
