"""One notice to every notifier that wants it, side by side."""

import asyncio
from typing import TYPE_CHECKING
from weakref import WeakValueDictionary

from killswitch.inventory import Inventory, MissingSecret
from killswitch.inventory.sections.serve import Notifier
from killswitch.model import HaltResult, Level
from killswitch.text import printable, seconds

if TYPE_CHECKING:
    from killswitch.notify.messages import Notice

PATIENCE = 3.0
"""Seconds for all the tries. A person at a terminal is waiting; `serve` asks for more."""

_turns: WeakValueDictionary[tuple[object, ...], asyncio.Lock] = WeakValueDictionary()


async def send(inventory: Inventory, result: HaltResult, *, patience: float = PATIENCE) -> list[str]:
    """Announce a halt, a resume or a drill. Returns a warning for each notifier that failed."""
    if not inventory.notify or result.refused or (result.dry_run and result.action != "drill"):
        return []
    from killswitch.notify.messages import of_result

    try:
        notice = of_result(result)
    except Exception as error:  # The halt's own report must still reach its caller.
        return [f"no notifier was told: the notice could not be written ({type(error).__name__})"]
    return await _spread(inventory, notice, patience)


async def remark(inventory: Inventory, level: Level, text: str, *, patience: float = PATIENCE) -> list[str]:
    """Say that something did not halt at `level`. It pages nobody, since no resume would end the page."""
    from killswitch.notify.messages import of_remark

    return await _spread(inventory, of_remark(inventory.name, level, text), patience)


async def _spread(inventory: Inventory, notice: "Notice", patience: float) -> list[str]:
    causes = await asyncio.gather(*(_tell(one, notice, patience) for one in inventory.notify.values()))
    named = zip(inventory.notify, causes, strict=True)
    return [printable(f"notifier {name} was not told: {cause}") for name, cause in named if cause]


async def _tell(notifier: Notifier, notice: "Notice", patience: float) -> str | None:
    from killswitch.notify.delivery import Undelivered, deliver
    from killswitch.notify.messages import request_for

    loop = asyncio.get_running_loop()
    until = loop.time() + patience
    # In order: a page that was still being retried when its resolve went out would stay open for ever.
    turn = _turns.setdefault((loop, notice.inventory, notifier.name), asyncio.Lock())
    try:
        if request := request_for(notifier, notice):
            async with asyncio.timeout_at(until), turn:
                await deliver(request, until)
    except (MissingSecret, Undelivered) as error:
        return str(error)
    except TimeoutError:
        return f"no answer within {seconds(patience)}"
    except Exception as error:  # Its text may quote the address, which is a secret.
        return f"{type(error).__name__}; check its address and headers"
    return None
