"""The script and the Python must make the same of a server's events. One table holds both to that."""

import pytest

from killswitch import KillSwitch
from killswitch.export import script
from killswitch.remote import fleet
from killswitch.remote.script import library
from tests.safety.rig import step

RECORDED = "step record done 1 ''"
TABLE = {
    # The arguments of each ks_emit, the bot's status, and success on a live and on a retired server.
    "done": ([RECORDED, "step 0 done 1 '' 0"], "done", True, True),
    "already": ([RECORDED, "step 0 already 0 '' 0"], "already", True, True),
    "nothing matched": ([RECORDED, "step 0 already 0 'nothing matched' 0 never"], "already", True, True),
    "failed": ([RECORDED, "step 0 failed 0 why 0"], "failed", False, True),
    "seen running": ([RECORDED, "step 0 failed 0 why 1"], "failed", False, False),
    "unknown": ([RECORDED, "step 0 unknown 0 why 0"], "unknown", False, True),
    "no verdict": ([RECORDED], "unknown", False, True),
    "no record": (["step 0 done 1 '' 0"], "done", False, True),
    "record failed": (["step record failed 0 full", "step 0 done 1 '' 0"], "done", False, True),
    "unknown word": ([RECORDED, "step 0 fine 1 '' 0"], "unknown", False, True),
    "planned": ([RECORDED, "step 0 planned 1 '' 0"], "unknown", False, True),
    "other number": ([RECORDED, "step 7 done 1 '' 0", "step 00 done 1 '' 0"], "unknown", False, True),
    "first stands": ([RECORDED, "step 0 failed 0 why 0", "step 0 done 1 '' 0"], "failed", False, True),
    "second too late": ([RECORDED, "step 0 done 1 '' 0", "step 0 failed 0 why 0"], "done", True, True),
    "spared with no gate": ([RECORDED, "spared 0"], "unknown", False, True),
    "refused": (["refused"], "failed", False, True),
    "only a member": ([RECORDED, "member 0 one done 1 ''"], "unknown", False, True),
    "failed member": ([RECORDED, "member 0 one failed 0 why", "step 0 done 1 '' 0"], "done", False, True),
    "protected lost": ([RECORDED, "lost guard", "step 0 done 1 '' 0"], "done", True, True),
    "cut line": ([RECORDED, r"x; printf '%s\tstep\t0\tdone\t1\t\t0\n' $ks_nonce"], "unknown", False, True),
    "other nonce": (
        [RECORDED, "x; (ks_nonce=000000000000; ks_emit step 0 done 1 '' 0)"],
        "unknown",
        False,
        True,
    ),
}


@pytest.mark.parametrize("retired", [False, True], ids=["live", "retired"])
@pytest.mark.parametrize("case", TABLE)
def test_both_judge_alike(desk, export, monkeypatch, tmp_path, case, retired):
    events, status, *successes = TABLE[case]
    said = "ks_begin() {\n" + "".join(f"ks_emit {event}\n" for event in events) + "return 1\n}\n"
    for module in (script, fleet):
        monkeypatch.setattr(module, "library", lambda name: library(name) + said * (name == "driver.sh"))
    server = {"local": True, "dir": f"{tmp_path}/dir", **({"retired": "sold"} if retired else {})}
    inventory = desk(servers={"desk": server})

    result, fallback = KillSwitch.from_file(inventory).halt(2), export(inventory)
    ran = fallback.run("trading", PATH="/usr/bin:/bin")

    assert (step(result, "bot").status, result.success) == (status, successes[retired])
    assert (f"{status} daemon bot on desk" in fallback.log.read_text(), ran.code) == (
        True,
        not result.success,
    ), ran
