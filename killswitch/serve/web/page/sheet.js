// The sheet that shows what will happen, before the tap that does it.

import { call } from "./api.js";
import { $, button, lines } from "./dom.js";

const VERBS = [, "Halt asset", "Halt trading", "Freeze agents", "Full stop"];
const FIELDS = ["asset", "scope", "tokens", "answer", "reason", "pin", "phrase"];
const PREVIEW_PATIENCE = 120_000;
// Longer than a double tap, so that the tap which opens the sheet cannot also confirm it.
const DOUBLE_TAP = 350;

let task = null;
let previews = 0;
let openedAt = 0;

export function askHalt(level, state, again) {
  const typed = () => $("assets").value.split(/[\s,]+/).filter(Boolean);
  open({
    title: again ? `Retry: halt ${again.subject}?` : `${VERBS[level]}?`,
    verb: `${VERBS[level]} now`,
    style: "danger",
    fields: level === 1 && !again ? ["asset", "reason"] : ["reason"],
    path: "halt",
    async preview() {
      const scope = { level, assets: again?.assets ?? typed(), only: again?.only ?? [] };
      if (level === 1 && !scope.assets.length) return { lines: plain("Choose an asset to see what will stop.") };
      const { status, data } = await call("POST", "plan", scope, PREVIEW_PATIENCE);
      return status === 200 ? { ...data, body: scope } : { error: data.error };
    },
  });
  $("reason").value = again?.reason ?? "";
  const add = (asset) => {
    $("assets").value = [...new Set([...typed(), asset])].join(", ");
    preview();
  };
  $("known-assets").replaceChildren(...state.known_assets.slice(0, 12).map((name) => button(name, () => add(name))));
}

export function askResume(state, tokens = false) {
  const assets = new Set(state.halts.flatMap((halt) => halt.assets));
  const scopes = [
    ["Everything", {}],
    ...(state.active_level > 3 ? [["Services only: keep the agent freeze", { to: 3 }]] : []),
    ...(state.active_level > 2 ? [["All but trading: keep the trading halt", { to: 2 }]] : []),
    ...[...assets].map((asset) => [`Only ${asset}`, { assets: [asset] }]),
  ];
  $("scope").replaceChildren(...scopes.map(([text]) => new Option(text)));
  open({
    title: "Resume?",
    verb: "Resume now",
    style: "solid",
    fields: [scopes.length > 1 && "scope", state.has_tokens && "tokens", "reason"],
    path: "resume",
    tokens,
    async preview() {
      const scope = { ...scopes[$("scope").selectedIndex][1], restore_tokens: $("restore").checked };
      const { data } = await call("POST", "resume", { ...scope, dry_run: true }, PREVIEW_PATIENCE);
      // Only the halts that were shown are released, not one that arrives while the sheet is open.
      return data.released && !data.refused ? { ...data, error: "", body: { ...scope, ids: data.released } } : { error: data.error };
    },
  });
}

export function askAnswer(question) {
  const body = { id: question.id, server: question.server };
  open({
    title: "Answer an agent",
    verb: "Send answer",
    style: "solid",
    fields: ["answer"],
    path: "answer",
    preview: async () => ({ lines: [{ text: question.question, tone: "strong" }, ...plain(question.context)], body }),
  });
  $("choices").replaceChildren(...question.choices.map((choice) => button(choice, () => ($("answer").value = choice))));
}

// A halt that has begun speaks for itself on the page behind, so its sheet gets out of the way.
export function yieldTo(state) {
  const ours = (run) => run.running && run.action === task.path && run.actor === `${state.operator}@web`;
  if (task?.sent && state.runs.some(ours)) close();
}

export function close() {
  task = null;
  $("sheet-form").reset();
  $("sheet").close();
}

function open(next) {
  close();
  task = next;
  openedAt = performance.now();
  $("sheet-title").textContent = next.title;
  $("confirm").textContent = next.verb;
  $("confirm").className = next.style;
  $("restore").checked = Boolean(next.tokens);
  $("choices").replaceChildren();
  $("message").textContent = "";
  for (const field of FIELDS) $(`${field}-field`).hidden = !next.fields.includes(field);
  $("sheet").showModal();
  preview();
}

async function preview() {
  const [mine, turn] = [task, ++previews];
  mine.body = null;
  $("confirm").disabled = true;
  $("preview").replaceChildren(...lines(plain("Working out what will change…")));
  const found = await mine.preview();
  if (task !== mine || turn !== previews) return;
  $("preview").replaceChildren(...lines(found.lines ?? []));
  $("sheet-error").textContent = found.error ?? "";
  $("pin-field").hidden = !found.needs_pin;
  $("phrase-field").hidden = !found.confirmation;
  $("phrase-prompt").textContent = `Type ${found.confirmation}`;
  await new Promise((done) => setTimeout(done, openedAt + DOUBLE_TAP - performance.now()));
  if (task !== mine || turn !== previews) return;
  mine.body = found.body;
  $("confirm").disabled = !found.body;
}

async function confirm(event) {
  event.preventDefault();
  const mine = task;
  if (!mine?.body || mine.sent) return;
  const typed = { reason: "reason", pin: "pin", confirmation: "phrase", answer: "answer" };
  const given = Object.entries(typed).filter(([, field]) => !$(`${field}-field`).hidden);
  const body = { ...mine.body, ...Object.fromEntries(given.map(([key, field]) => [key, $(field).value])) };
  mine.sent = $("confirm").disabled = true;
  $("sheet-error").textContent = "";
  const { status, data } = await call("POST", mine.path, body);
  const reported = status === 200 || (status === 424 && data.steps);
  const error = status ? data.error : "No answer: this may or may not have happened. Check, or try again.";
  if (task !== mine) {
    $("message").textContent = reported ? "" : error;
  } else if (reported) {
    close();
  } else {
    mine.sent = $("confirm").disabled = false;
    $("sheet-error").textContent = error;
    if (/PIN/.test(error)) $("pin").value = "";
  }
  if (mine.path !== "answer") window.scrollTo(0, 0);
}

const plain = (text) => (text ? [{ text, tone: "plain" }] : []);

$("sheet-form").onsubmit = confirm;
$("cancel").onclick = () => performance.now() - openedAt > DOUBLE_TAP && close();
$("sheet").oncancel = close;
$("assets").oninput = $("scope").onchange = $("restore").onchange = preview;
