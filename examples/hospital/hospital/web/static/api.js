// Requests to the server. Every failure becomes an Error with a sentence for the user.

export const session = { user: null, onEnd: null };

// A query string without the empty fields.
export const query = (fields) => new URLSearchParams(Object.entries(fields).filter(([, value]) => value));

export async function call(method, url, body, headers = {}) {
  if (body && !(body instanceof File)) {
    [body, headers] = [JSON.stringify(body), { "Content-Type": "application/json" }];
  }
  if (session.user) headers["X-User"] = session.user.id;
  const unsure = method === "GET" || !session.user ? "" : " Check whether it was done before you repeat it.";
  const signal = AbortSignal.timeout(body instanceof File ? 120_000 : 20_000);
  const response = await fetch(url, { method, body, headers, signal, cache: "no-store" }).catch(() => {
    throw new Error(`The server cannot be reached.${unsure}`);
  });
  if (response.status === 204) return null;
  if (response.ok && response.headers.has("Content-Disposition")) return response.blob();
  const answer = await response.json().catch(() => null);
  if (response.ok && answer) return answer;
  const { status } = response;
  const detail = answer?.detail ?? answer?.error ?? `The server gave no proper answer (HTTP ${status}).${unsure}`;
  if (status === 401 && session.user) session.onEnd(detail);
  const fields = Array.isArray(detail) ? detail : null;
  throw Object.assign(new Error(fields ? fields[0].msg : detail), { status, fields });
}
