// Keeps a copy of the page's own files, so that a reload while serve is down still gives its advice.
// Nothing of the fleet is kept: calls of the API never pass through here.

const FILES = ["./", "page.css", "icon.svg", "page.js", "api.js", "dom.js", "servers.js", "sheet.js", "view.js"];
const ADDRESSES = FILES.map((name) => new URL(name, location).href);
const STORE = registration.scope;
const PATIENCE = 3000;

oninstall = (event) => event.waitUntil(caches.open(STORE).then((kept) => kept.addAll(FILES)).then(() => skipWaiting()));

onfetch = (event) => {
  const address = event.request.url.split(/[?#]/)[0];
  if (ADDRESSES.includes(address)) event.respondWith(freshOrKept(event.request, address));
};

async function freshOrKept(request, address) {
  const kept = await caches.open(STORE);
  const fresh = await Promise.race([fetch(request).catch(() => null), new Promise((done) => setTimeout(done, PATIENCE))]);
  // A proxy answers 502 for a serve that is down. Its own sign-in page must still get through.
  if (!fresh || fresh.status >= 500) return (await kept.match(address)) ?? fresh ?? Response.error();
  if (fresh.ok && !fresh.redirected) await kept.put(address, fresh.clone());
  return fresh;
}
