"""The three invariants, judged from outside by processes, rows and files."""

from tests.fleet.firm import RUNNING, STOPPED_AT

VERIFIED = ("done", "already")


class Violation(Exception):
    pass


class Judge:
    def __init__(self, firm):
        self.firm = firm
        self.first = firm.state()
        self.untouchable = firm.pids()
        self.claims = 0

    def allow(self, level):
        """A halt at this level has begun, so its daemons are no longer bystanders."""
        for name in STOPPED_AT.get(level, ()):
            self.untouchable.pop(name, None)

    def rebooted(self, server):
        for name in self.untouchable:
            if self.firm[name].server is server:
                self.untouchable[name] = self.firm[name].pids

    def check_bystanders(self):
        now = self.firm.pids(self.untouchable)
        if now != self.untouchable:
            raise Violation(f"2: pids that nothing may touch were {self.untouchable}, and are {now}")

    def check_halt(self, result):
        """A resume that raced with the halt, and released it, has rightly undone its effects."""
        if any(self._has_released(server, result["halt_id"]) for server in self.firm.fleet.servers.values()):
            return
        self._check_steps(result, self._halt_took_effect)
        if result["success"] and (left := self.firm.running() & STOPPED_AT[result["level"]]):
            raise Violation(f"1: the halt succeeded, but {sorted(left)} still run")

    def check_resume(self, result):
        self._check_steps(result, self._resume_took_effect)
        if result["success"] and not result["active_level"] and self.firm.running() != RUNNING:
            raise Violation(f"1: the resume succeeded, but only {sorted(self.firm.running())} run")

    def check_all_stopped(self):
        firm = self.firm
        found = firm.running(), firm.tokens_revoked(), firm.env_locked()
        if found != (RUNNING - STOPPED_AT[4], True, True):
            raise Violation(f"3: after the last halt, (running, revoked, locked) is {found}")

    def check_all_restored(self):
        firm = self.firm
        if (state := firm.state()) != self.first:
            changed = {key: value for key, value in state.items() if value != self.first[key]}
            raise Violation(f"3: after the last resume, {changed}")
        if records := firm.records(firm.trade) + firm.records(firm.broker):
            raise Violation(f"3: after the last resume, gates still see {records}")

    def _check_steps(self, result, took_effect):
        for step in result["steps"]:
            if step["status"] in VERIFIED:
                self.claims += 1
                if not took_effect(step, result):
                    raise Violation(f"1: the effect of this step is absent: {step}")

    def _has_released(self, server, halt_id):
        return server.path(f"/var/lib/killswitch/released/{halt_id}.json").exists()

    def _halt_took_effect(self, step, result):
        if step["kind"] == "record":
            name = f"/var/lib/killswitch/halts/{result['level']}-{result['halt_id']}.json"
            record = self.firm.fleet[step["server"]].path(name)
            return record.exists() and result["halt_id"] in record.read_text()
        if step["kind"] == "daemon":
            return self.firm[step["name"]].gone
        return self.firm.tokens_revoked() if step["kind"] == "registry" else self.firm.env_locked()

    def _resume_took_effect(self, step, result):
        if step["kind"] == "record":
            records = self.firm.records(self.firm.fleet[step["server"]])
            return not any(halt_id in record for halt_id in result["released"] for record in records)
        if step["kind"] == "registry":
            return self.firm.tokens() == self.first["tokens"]
        if step["kind"] == "env_file":
            return step["held"] or self.firm.env_files() == self.first["env files"]
        return step["held"] or self.firm[step["name"]].running == (step["name"] in RUNNING)
