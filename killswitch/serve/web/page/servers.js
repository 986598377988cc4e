// The groups and servers, folded until they are opened or searched for.

import { $, button, element, fill } from "./dom.js";

const MOST_FOUND = 30;
const FEW = 3;

const flipped = new Set();

export function drawServers(state, acts) {
  const again = () => drawServers(state, acts);
  const view = { ...acts, state, again, halted: new Set(state.halted), words: $("search").value.trim().toLowerCase() };
  $("search").oninput = again;
  $("search").hidden = state.places.length <= FEW;
  fill($("daemons"), view.words ? found(view) : grouped(view));
}

function grouped(view) {
  const { places } = view.state;
  const loose = places.filter((place) => !place.groups.length);
  const groups = groupsOf(places).flatMap(([name, members]) => groupRows(view, name, members, name));
  if (loose.length > FEW) return [...groups, ...groupRows(view, "In no group", loose)];
  return [...groups, ...loose.flatMap((place) => serverRows(view, place, "", places.length <= FEW))];
}

function found(view) {
  const fits = (name) => name.toLowerCase().includes(view.words);
  const groups = groupsOf(view.state.places).filter(([name]) => fits(name));
  const servers = view.state.places.filter((place) => fits(place.name) || daemonsOf(view, place).some((one) => fits(one.name)));
  const rows = [
    ...groups.flatMap(([name, members]) => groupRows(view, name, members, name)),
    ...servers.slice(0, MOST_FOUND).flatMap((place) => serverRows(view, place, "", servers.length <= FEW)),
  ];
  if (servers.length > MOST_FOUND) rows.push(element("li", "dim", `and ${servers.length - MOST_FOUND} more; type on`));
  return rows.length ? rows : [element("li", "dim", "Nothing has that name.")];
}

function groupsOf(places) {
  const groups = new Map();
  for (const place of places) for (const name of place.groups) (groups.get(name) ?? groups.set(name, []).get(name)).push(place);
  return [...groups];
}

const daemonsOf = (view, place) => view.state.fleet.by_server?.[place.name] ?? [];
const inTrouble = (view, place) => daemonsOf(view, place).some((one) => one.tone === "bad");

function groupRows(view, title, members, name) {
  const troubled = members.filter((place) => inTrouble(view, place));
  const halted = members.filter((place) => view.halted.has(place.name)).length;
  const figures = [`${members.length} server${members.length === 1 ? "" : "s"}`, halted && `${halted} halted`];
  const trouble = troubled.length && `${troubled.length} in trouble`;
  const [row, open] = heading(view, { title, name, halted, figures, trouble, open: false });
  const ordered = new Set([...troubled, ...members]);
  return [row, ...(open ? [...ordered].flatMap((place) => serverRows(view, place, "member", false)) : [])];
}

function serverRows(view, place, indent, openAtFirst) {
  const daemons = daemonsOf(view, place);
  const halted = view.halted.has(place.name);
  const running = daemons.filter((one) => one.tone === "good").length;
  const bad = daemons.filter((one) => one.tone === "bad").length;
  const figures = [view.state.fleet.current ? `${running} of ${daemons.length} running` : "not read yet", halted && "halted"];
  const [row, open] = heading(view, { title: place.name, name: place.name, halted, figures, trouble: bad && `${bad} in trouble`, open: openAtFirst });
  row.className = indent;
  const daemon = (one) => element("li", "daemon", element("div", "", one.name, element("small", "", one.role)), element("span", one.tone, one.label));
  return [row, ...(open ? daemons.map(daemon) : [])];
}

function heading(view, { title, name, halted, figures, trouble, open }) {
  const key = `${open} ${title}`;
  const opener = button(title, () => {
    if (!flipped.delete(key)) flipped.add(key);
    $("search").oninput();
  });
  const isOpen = open !== flipped.has(key);
  opener.className = "opener";
  opener.setAttribute("aria-expanded", isOpen);
  opener.append(element("small", "", figures.filter(Boolean).join(", "), trouble && element("span", "bad", `, ${trouble}`)));
  const act = (verb, action) => Object.assign(button(verb, () => action(name)), { ariaLabel: `${verb} ${name}` });
  const acts = name && element("div", "row", halted && act("Resume", view.onResume), act("Halt", view.onHalt));
  return [element("li", "", opener, acts), isOpen];
}
