// Draws the document of GET /api/state.

import { $, ago, button, element, fill, lines } from "./dom.js";

const TITLES = ["No halt", "Asset halt", "Trading halt", "Agent freeze", "Full stop"];
const MOST_HALTS = 2;

export function draw(state, onAnswer) {
  const when = (at) => ago(state.now - Date.parse(at) / 1000);
  document.title = `${state.headline} · ${state.inventory}`;
  $("inventory").textContent = state.inventory;
  $("operator").textContent = state.operator;
  $("armed").textContent = `${state.armed} of ${state.servers} servers armed`;
  $("armed").className = `live ${state.armed < state.servers ? "warn" : "dim"}`;
  drawLevel(state, when);
  fill($("runs"), state.runs.map(run));
  drawQuestions(state.questions, onAnswer);
  // While a run is under way, the last reading shows it half done.
  $("trouble-card").hidden = !state.fleet.trouble?.length || state.runs.some((one) => one.running);
  fill($("problems"), lines(state.fleet.trouble ?? []));
  const recent = state.recent.entries?.map((entry) => past(entry, when));
  fill($("recent"), recent?.length ? recent : [note(recent ? "None in this controller's log." : "Reading the log…")]);
}

function drawLevel(state, when) {
  const { fleet, active_level: level } = state;
  // A retry by someone else is another halt of the same things.
  const halts = state.halts.filter((halt, at) => state.halts.findIndex((one) => one.subject === halt.subject) === at);
  const revoked = fleet.tokens_revoked && "Tokens are still revoked.";
  const approvals = state.approvals && `A resume needs ${state.approvals} approvals.`;
  const [tone, check] = verdict(state);
  $("level").className = `banner ${revoked && tone === "good" ? "warn" : tone}`;
  $("level-title").textContent = level || fleet.current ? state.headline : "Checking…";
  $("level-check").textContent = [check, revoked, approvals].filter(Boolean).join(" ");
  $("level-age").textContent = fleet.current ? [`Read ${ago(fleet.age)}`, fleet.holds].filter(Boolean).join("; ") : "Not read yet";
  const listed = halts.slice(0, MOST_HALTS).map((halt) =>
    element(
      "li", "",
      element("div", "brief", `Halts ${halt.subject}${halt.reason ? `: ${halt.reason}` : ""}`),
      element("small", "", `${halt.actor || "someone unknown"}, ${when(halt.started_at)}${clock(halt.started_at)}`),
    ),
  );
  fill($("halts"), halts.length > MOST_HALTS ? [...listed, note(`and ${halts.length - MOST_HALTS} more`)] : listed);
  $("retry").hidden = !retryable(state);
  $("resume").hidden = !(level || fleet.unfinished);
  $("restore-tokens").hidden = !revoked;
}

function verdict({ fleet, runs, active_level: level }) {
  if (runs.some((one) => one.running)) return ["", "Under way."];
  if (failedHalt(runs)) return ["bad", "INCOMPLETE."];
  if (!fleet.current) return ["", fleet.error ? `Cannot read the servers: ${fleet.error}` : "Asking the servers."];
  if (fleet.unfinished) return ["bad", "A resume is unfinished."];
  if (!fleet.success) return ["bad", level ? "INCOMPLETE." : "Not every server answered."];
  if (level) return ["warn", "Verified on the servers."];
  if (fleet.daemons.some((one) => one.state === "unknown")) return ["", "Some daemons could not be read."];
  return [fleet.trouble.length ? "" : "good", ""];
}

// The servers' word cannot clear a failed venue or hook, so a failed result counts until it is retried.
const failedHalt = (runs) => runs.find((one) => one.halt && !one.running && !one.success)?.halt;

export function retryable({ fleet, halts, runs }) {
  if (runs.some((one) => one.running)) return undefined;
  return failedHalt(runs) ?? (fleet.current && !fleet.success ? halts[0] : undefined);
}

function run(one) {
  const name = one.action === "halt" ? "Halt" : "Resume";
  const title = one.running ? `${name} under way: ${one.reported} steps in` : `${name} result, ${ago(one.age)}`;
  const broken = !one.running && one.success === null;
  const warning = broken ? [{ text: "BROKE OFF: the outcome is unknown", tone: "bad" }] : [];
  const body = element("div", "lines", ...lines([...warning, ...one.lines]));
  return element("section", "card", element("h2", "", title), body);
}

function drawQuestions(questions, onAnswer) {
  const open = questions.open ?? [];
  $("questions-card").hidden = !open.length;
  $("unasked").hidden = !questions.lines?.length;
  const rows = open.map((question) => {
    const asker = element("small", "", [question.session_id, question.server].filter(Boolean).join(" on "));
    const row = element("li", "", element("div", "", element("div", "brief", question.question), asker), button("Answer", () => onAnswer(question)));
    row.dataset.id = question.id;
    return row;
  });
  fill($("questions"), rows);
  fill($("questions-problems"), lines(questions.lines ?? []));
}

function past(entry, when) {
  const kind = [entry.event === "resume" ? "Resume" : TITLES[entry.level], ...(entry.assets ?? [])].join(" ");
  const what = element("div", "brief", entry.only?.length ? `${kind}, only ${entry.only.join(", ")}` : kind);
  const who = element("small", "brief", `${entry.actor}, ${when(entry.at)}${entry.reason ? `: ${entry.reason}` : ""}`);
  const outcome = element("span", entry.success ? "dim" : "bad", entry.success ? "complete" : "INCOMPLETE");
  return element("li", "", element("div", "", what, who), outcome);
}

function clock(at) {
  const moment = new Date(at);
  return Number.isNaN(+moment) ? "" : ` (${moment.toLocaleTimeString([], { timeStyle: "short" })})`;
}

const note = (text) => element("li", "dim", text);
