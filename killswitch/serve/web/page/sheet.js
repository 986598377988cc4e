// The sheet that shows what will happen, before the tap that does it.

import { call } from "./api.js";
import { $, button, lines } from "./dom.js";

const VERBS = [, "Halt asset", "Halt trading", "Freeze agents", "Full stop"];
const FIELDS = ["asset", "scope", "tokens", "answer", "reason", "now", "pin", "phrase"];
const PLAN_PATIENCE = 5000;
const PREVIEW_PATIENCE = 120_000;
const MOST_CHIPS = 12;
// Longer than a double tap, so that the tap which opens the sheet cannot also confirm it.
const DOUBLE_TAP = 350;

let task = null;
let previews = 0;
let openedAt = 0;

export function askHalt(level, state, again) {
  const typed = () => $("assets").value.split(/[\s,]+/).filter(Boolean);
  const put = (assets) => {
    $("assets").value = `${[...new Set(assets)].join(", ")}, `;
    preview();
  };
  open({
    title: again ? `Retry: halt ${again.subject}?` : `${VERBS[level]}?`,
    verb: `${VERBS[level]} now`,
    style: "danger",
    fields: [level === 1 && !again && "asset", "reason", "now"],
    path: "halt",
    async preview() {
      // The word that is being typed narrows the buttons, and a button takes its place.
      const word = $("assets").value.split(/[\s,]+/).at(-1);
      const fitting = state.known_assets.filter((name) => name.toUpperCase().includes(word.toUpperCase()));
      const chips = fitting.slice(0, MOST_CHIPS).map((name) => button(name, () => put([...typed().filter((one) => one !== word), name])));
      const more = fitting.length > MOST_CHIPS ? plain(`Type to find one of ${fitting.length - MOST_CHIPS} more.`) : [];
      $("known-assets").replaceChildren(...chips, ...lines(more));
      const scope = { level, assets: again?.assets ?? typed(), only: again?.only ?? [] };
      if (level === 1 && !scope.assets.length) return { lines: plain("Choose an asset to see what will stop.") };
      const found = await plan(scope);
      const mend = ([wrong, right]) => button(`Did you mean ${right}?`, () => put(typed().map((one) => (one === wrong ? right : one))));
      return { ...found, mends: again ? [] : Object.entries(found.suggestions ?? {}).map(mend) };
    },
  });
  $("reason").value = again?.reason ?? "";
}

export function askHaltOf(name) {
  $("scope").replaceChildren(...["Trading", "Trading and agents", "Everything"].map((text) => new Option(text)));
  open({
    title: `Halt only ${name}?`,
    verb: "Halt now",
    style: "danger",
    fields: ["scope", "reason", "now"],
    path: "halt",
    preview: () => plan({ level: 2 + $("scope").selectedIndex, only: [name] }),
  });
}

async function plan(scope) {
  const { status, data } = await call("POST", "plan", scope, PLAN_PATIENCE);
  return status === 200 ? { ...data, body: scope } : { error: data.error, silent: !status };
}

export function askResume(state, name) {
  const assets = new Set(state.halts.flatMap((halt) => halt.assets));
  const parts = name ? [] : state.halts.filter((halt) => halt.only.length && halt.only.length < 5).map((halt) => halt.only);
  const scopes = [
    [name ? `Everything on ${name}` : "Everything", {}],
    ...(state.active_level > 3 ? [["Services only: keep the agent freeze", { to: 3 }]] : []),
    ...(state.active_level > 2 ? [["All but trading: keep the trading halt", { to: 2 }]] : []),
    ...[...assets].map((asset) => [`Only ${asset}`, { assets: [asset] }]),
    ...new Map(parts.map((only) => [`Only ${only.join(", ")}`, { only }])),
  ];
  $("scope").replaceChildren(...scopes.map(([text]) => new Option(text)));
  open({
    title: name ? `Resume only ${name}?` : "Resume?",
    verb: "Resume now",
    style: "solid",
    fields: [scopes.length > 1 && "scope", state.has_tokens && !name && "tokens", "reason"],
    path: "resume",
    preview: () => rehearse({ only: name ? [name] : [], ...scopes[$("scope").selectedIndex][1], restore_tokens: $("restore").checked }),
  });
}

export function askRestore() {
  open({
    title: "Restore the tokens?",
    verb: "Restore now",
    style: "solid",
    fields: ["reason"],
    path: "resume",
    preview: () => rehearse({ ids: [], restore_tokens: true }),
  });
}

async function rehearse(scope) {
  const { status, data } = await call("POST", "resume", { ...scope, dry_run: true }, PREVIEW_PATIENCE);
  if (!data.released || data.refused) return { error: data.error, silent: !status };
  const lacking = data.signers_needed - data.signers.length;
  if (lacking > 0) return { lines: data.lines, error: `Approvals still needed: ${lacking}. Each person runs: killswitch approve` };
  // Only the halts that were shown are released, not one that arrives while the sheet is open.
  return { ...data, error: "", body: { ...scope, ids: data.released } };
}

export function askAnswer(question) {
  const asker = [question.session_id, question.server].filter(Boolean).join(" on ");
  const texts = [question.question, question.context].filter(Boolean).map((text) => ({ text, tone: "verbatim" }));
  const tooLong = { error: "This is too long to show whole. Read it with: killswitch agent questions" };
  open({
    title: `${asker} asks`,
    verb: "Send answer",
    style: "solid",
    fields: [question.whole && "answer"],
    path: "answer",
    done: (body) => `Sent to ${asker}: ${body.answer}`,
    preview: async () => (question.whole ? { lines: texts, body: { id: question.id, server: question.server } } : tooLong),
  });
  const choose = (choice) => button(choice, () => ($("answer").value = choice));
  if (question.whole) $("choices").replaceChildren(...question.choices.map(choose));
}

// A halt that has begun speaks for itself on the page behind, so its sheet gets out of the way.
export function yieldTo(state) {
  const ours = (run) => run.running && run.action === task.path && run.actor === `${state.operator}@web`;
  if (!task?.sent || !state.runs.some(ours)) return;
  close();
  window.scrollTo(0, 0);
}

export function close() {
  if (task) {
    document.body.classList.add("settling");
    setTimeout(() => document.body.classList.remove("settling"), DOUBLE_TAP);
  }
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
  $("choices").replaceChildren();
  $("message").textContent = $("notice").textContent = $("sheet-error").textContent = "";
  $("suggestions").replaceChildren();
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
  $("sheet-error").textContent = found.silent ? `${found.error} Still trying.` : (found.error ?? "");
  $("suggestions").replaceChildren(...(found.mends ?? []));
  if (found.silent) setTimeout(() => task === mine && turn === previews && preview(), 1000);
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
  if (!$("now-field").hidden) body.now = $("now").checked;
  mine.sent = $("confirm").disabled = true;
  $("confirm").textContent = "Sending…";
  $("sheet-error").textContent = "";
  const { status, data } = await call("POST", mine.path, body);
  const reported = status === 200 || (status === 424 && data.steps);
  const error = status ? data.error : "No answer: this may or may not have happened. Check, or try again.";
  if (reported && mine.done) $("notice").textContent = mine.done(body);
  if (task !== mine) {
    $("message").textContent = reported ? "" : error;
  } else if (reported) {
    close();
  } else {
    mine.sent = $("confirm").disabled = false;
    $("confirm").textContent = mine.verb;
    $("sheet-error").textContent = error;
    if (/PIN/.test(error)) $("pin").value = "";
  }
  window.scrollTo(0, 0);
}

const plain = (text) => (text ? [{ text, tone: "plain" }] : []);

$("sheet-form").onsubmit = confirm;
$("cancel").onclick = () => performance.now() - openedAt > DOUBLE_TAP && close();
$("sheet").oncancel = close;
$("assets").oninput = $("scope").onchange = $("restore").onchange = preview;
