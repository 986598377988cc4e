// A client for the pm2 daemon's socket. Arguments: PM2_HOME, the app, an action and its operands.
//
// A message is a byte with the version (1) and the number of parts, then each part after its
// length. A request has two parts: the call as "j:JSON", and "s:ID", which the reply repeats.

const fs = require("fs");
const [home, app, action, ...operands] = process.argv.slice(1);
const socket = require("net").connect(home + "/rpc.sock");
const waiting = new Map();
let unread = Buffer.alloc(0);

function fail(error) {
  const causes = {
    ENOENT: "no daemon runs in " + home + "; check user and home",
    ECONNREFUSED: "the daemon in " + home + " has died",
    EACCES: "this login may not use " + home + "; set user and sudo: true",
  };
  fs.writeSync(1, (causes[error.code] || error.message) + "\n");
  process.exit(1);
}

function part(text) {
  const bytes = Buffer.from("...." + text);
  bytes.writeUInt32BE(bytes.length - 4);
  return bytes;
}

function call(method, ...args) {
  const id = "s:" + waiting.size;
  socket.write(Buffer.concat([Buffer.of(0x12), part("j:" + JSON.stringify({ type: "call", method, args })), part(id)]));
  return new Promise((resolve, reject) => {
    waiting.set(id, (reply) => ("error" in reply ? reject(new Error(reply.error)) : resolve(reply.args[0])));
  });
}

function takeReply() {
  const parts = [];
  let at = 1;
  while (parts.length < 2) {
    if (unread.length < at + 4 || unread.length < at + 4 + unread.readUInt32BE(at)) return false;
    const end = at + 4 + unread.readUInt32BE(at);
    parts.push(unread.toString("utf8", at + 4, end));
    at = end;
  }
  unread = unread.slice(at);
  waiting.get(parts[1])(JSON.parse(parts[0].slice(2)));
  return true;
}

// Root acts on these pids, so one that this user could not signal is left out.
function ownPid(pid) {
  try {
    return pid > 1 && process.kill(pid, 0) ? pid : 0;
  } catch (error) {
    return 0;
  }
}

function isSavedAsRunning() {
  try {
    return JSON.parse(fs.readFileSync(home + "/dump.pm2")).some((one) => one.name === app && one.status !== "stopped");
  } catch (error) {
    return error.code !== "ENOENT";
  }
}

const actions = {
  async list(instances) {
    const lines = isSavedAsRunning() ? ["saved"] : [];
    instances.forEach(({ pid, pm2_env: env }, number) => {
      lines.push(["instance", number, String(env.status).replace(/\s/g, "-"), ownPid(pid)].join(" "));
      if (env.watch) lines.push(["watch", number, env.watch.length ? JSON.stringify(env.watch) : true].join(" "));
      if (env.cron_restart && env.cron_restart !== "0") lines.push("cron");
    });
    fs.writeSync(1, lines.join("\n") + "\n");
  },

  // A stop is answered only when the process has gone. The ping shows that all have been read.
  async stop(instances) {
    for (const { pm_id: id, pm2_env: env } of instances) {
      await call("stopWatch", "stopProcessId", id);
      if (!["stopping", "errored"].includes(env.status)) call("stopProcessId", id).catch(() => {});
    }
    await call("ping", {});
  },

  watch: (instances) => call("startWatch", "restartProcessId", { id: instances[operands[0]].pm_id }),

  // The operands are pairs: an instance, and what it watched.
  async start(instances) {
    for (let at = 0; at < operands.length; at += 2) {
      const { pm_id: id, pm2_env: env } = instances[operands[at]];
      const watch = JSON.parse(operands[at + 1]);
      if (typeof watch === "boolean") {
        call("restartProcessId", { id, env: {} }).catch(fail);
        continue;
      }
      // pm2 watches a list of paths only for a new entry, so make one as `pm2 resurrect` does.
      await call("prepare", { ...env, watch, status: "online", pm_id: undefined, instances: undefined });
      await call("deleteProcessId", id);
    }
    await call("ping", {});
  },
};

socket.on("error", fail);
socket.on("close", () => fail(new Error("the daemon closed its socket")));
socket.on("data", (chunk) => {
  unread = Buffer.concat([unread, chunk]);
  while (takeReply());
});
call("getMonitorData", {})
  .then((all) => actions[action](all.filter((one) => one.pm2_env.name === app)))
  .then(() => process.exit(0), fail);
