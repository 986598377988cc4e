"""Every demo daemon: `python -m killswitch.demo.daemon FOLDER [ASSET...]`. With assets, it is a gated bot."""

import fcntl
import os
import sys
import time

from killswitch.gate import StopInterrupt, check_trading


def main(folder: str, *assets: str) -> None:
    """Run until stopped, or until the demo's folder is gone."""
    with open(os.path.join(folder, "pid"), "a") as pid:
        # The lock ends with the process, so the demo can see who lives without asking killswitch.
        fcntl.flock(pid, fcntl.LOCK_EX)
        pid.truncate(0)
        print(os.getpid(), file=pid, flush=True)
        with open(os.path.join(folder, "orders.log"), "a", buffering=1) as orders:
            while os.path.exists(os.path.join(folder, "start")):
                orders.writelines(f"{_order(asset)} {asset}\n" for asset in assets)
                time.sleep(0.1)


def _order(asset: str) -> str:
    try:
        check_trading(asset)
    except StopInterrupt:
        return "refused"
    return "traded"


if __name__ == "__main__":
    main(*sys.argv[1:])
