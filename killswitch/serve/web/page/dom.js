// Everything from the server becomes a text node, never markup.

export const $ = (id) => document.getElementById(id);

export function element(tag, className, ...children) {
  const made = document.createElement(tag);
  made.className = className;
  made.append(...children.filter(Boolean));
  return made;
}

export function button(text, action) {
  const made = element("button", "", text);
  made.type = "button";
  made.onclick = action;
  return made;
}

export function lines(list) {
  const line = ({ text, tone }) => element("p", text.startsWith(" ") ? "detail" : tone, text.trim());
  return list.map((one) => (one.tone === "verbatim" ? element("p", one.tone, one.text) : line(one)));
}

// Replacing what has not changed would swallow a tap that began on it.
export function fill(parent, children) {
  children.forEach((child, at) => {
    const old = parent.children[at];
    if (!old) parent.append(child);
    else if (!child.isEqualNode(old)) old.replaceWith(child);
  });
  while (parent.children.length > children.length) parent.lastElementChild.remove();
}

export function ago(seconds) {
  if (!Number.isFinite(seconds)) return "at an unknown time";
  const [size, unit] = [[86400, "d"], [3600, "h"], [60, "min"]].find(([span]) => seconds >= span) ?? [1, "s"];
  return `${Math.max(0, Math.floor(seconds / size))} ${unit} ago`;
}
