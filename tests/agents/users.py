"""An unprivileged user's own install of killswitch on a test server."""

from pathlib import Path

import killswitch

CHECKOUT = Path(killswitch.__file__).parent.parent
PYTHON = "/srv/venv/bin/python"


def install(server):
    """A virtual environment with killswitch and none of its dependencies, which is on nobody's PATH."""
    server.run(["/usr/bin/python3", "-m", "venv", "--without-pip", "/srv/venv"])
    (packages,) = server.path("/srv/venv/lib").glob("*/site-packages")
    (packages / "killswitch.pth").write_text(f"{CHECKOUT}\n")


def python(server, user, source, **options):
    """Run the source as that user, and return its stdout."""
    prelude = "from killswitch.gate import *; from killswitch.session import *\n"
    env = {"HOME": f"/srv/home/{user}", **options.pop("env", {})}
    return server.run([PYTHON, "-c", prelude + source], user=user, env=env, cwd="/", **options).stdout.strip()
