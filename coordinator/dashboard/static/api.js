// Calls to the coordinator. Paths are relative, so the page works under a proxy's prefix too.

const POLL_TIMEOUT_MS = 5000;

export class Refusal extends Error {
  constructor(status, error) {
    super(error?.message ?? `the coordinator answered ${status}.`);
    this.status = status;
    this.field = error?.param;
  }
}

export const keys = {
  get: (kind) => sessionStorage.getItem(`kvrelay-${kind}-key`),
  set: (kind, key) => sessionStorage.setItem(`kvrelay-${kind}-key`, key.trim()),
  forget: () => ["admin", "api"].forEach((kind) => sessionStorage.removeItem(`kvrelay-${kind}-key`)),
};

export async function send(method, path, { body, key = keys.get("admin"), signal } = {}) {
  const headers = { ...(key && { authorization: `Bearer ${key}` }), "content-type": "application/json" };
  const response = await fetch(path, { method, headers, signal, body: body && JSON.stringify(body) });
  if (response.ok) return response;
  throw new Refusal(response.status, (await response.json().catch(() => null))?.error);
}

export const read = async (path) =>
  (await send("GET", path, { signal: AbortSignal.timeout(POLL_TIMEOUT_MS) })).json();
