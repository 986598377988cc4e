// Addresses are relative, so that a proxy may serve the page under any path.

export const session = { csrf: null };

// Never throws. Status 0 means that no answer came from serve itself.
export async function call(method, path, body, patience) {
  try {
    const response = await fetch(`api/${path}`, {
      method,
      headers: { "Content-Type": "application/json", "X-CSRF-Token": session.csrf ?? "" },
      body: body && JSON.stringify(body),
      signal: patience && AbortSignal.timeout(patience),
    });
    const data = await response.json();
    if (data.schema) return { status: response.status, data };
  } catch {
    // A proxy's error page ends up here too.
  }
  return { status: 0, data: { error: "No answer from killswitch." } };
}
