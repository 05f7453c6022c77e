"use strict";

// Buttons and forms post to the API.

const toast = document.getElementById("toast");
const NO_ANSWER = "No answer came, so this may or may not have been done.";
const DOUBLE_CLICK = 400;
let toastTimer;

function say(text, bad = false) {
  toast.textContent = text;
  toast.className = bad ? "bad" : "";
  clearTimeout(toastTimer);
  toastTimer = setTimeout(() => (toast.textContent = ""), bad ? 15000 : 6000);
}

// Only a refusal proves that nothing has changed. After any other error, that is not known.
function outcome(status, text) {
  let answer;
  try {
    answer = status === 204 ? {} : JSON.parse(text);
  } catch {
    return { error: "no answer came", problem: status >= 400 && status < 500 ? `Not done: error ${status}.` : NO_ANSWER };
  }
  if (status >= 500) answer.problem = `This may or may not have been done: ${answer.error ?? `error ${status}`}.`;
  else if (status >= 400) answer.problem = `Not done: ${answer.error ?? `error ${status}`}.`;
  return answer;
}

async function request(address, options) {
  try {
    const response = await fetch(address, { signal: AbortSignal.timeout(60000), ...options });
    return outcome(response.status, await response.text());
  } catch {
    return outcome(0, "");
  }
}

function withParameter(address, name, value) {
  const url = new URL(address, location.href);
  url.searchParams.set(name, value);
  return url.href;
}

// By the second click of a double click, another button may be under the pointer.
document.addEventListener("click", (event) => {
  if (event.detail < 2 || !event.target.closest("[hx-post]")) return;
  event.stopPropagation();
}, true);

// A bulk action counts its jobs first, so that the question can say how many there are.
async function actOnMany(path, { counter, done }, question) {
  let count = 0, above = null, answer = {};
  do {
    answer = await request(answer.next ? withParameter(counter, "before", answer.next) : counter);
    if (answer.problem) return say(`Not done, because the jobs could not be counted: ${answer.error}.`, true);
    count += answer.count;
    above ??= answer.above;
    say(answer.next ? `Counting: ${number(count)} ${noun(count)} so far…` : "");
  } while (answer.next);
  if (!count || !above) return say("No job matches any more.");
  if (!confirm(question.replace("{count}", number(count)).replace("{jobs}", noun(count)))) return;

  let changed = 0, skipped = 0, refusal;
  for (let before = above; before; before = answer.next) {
    answer = await request(withParameter(path, "before", before), { method: "POST" });
    if (answer.problem) return say((changed ? `Stopped after ${number(changed)} ${noun(changed)}. ` : "") + answer.problem, true);
    changed += answer.changed;
    skipped += answer.skipped;
    refusal ??= answer.refusal;
    const summary = done.replace("{n}", `${number(changed)} ${noun(changed)}`) + (skipped ? `, and skipped ${number(skipped)}` : "");
    say(summary + (answer.next ? " so far; keep this page open…" : refusal ? `: ${refusal}.` : "."), !answer.next && Boolean(refusal));
  }
}

let isBusy = false;

document.addEventListener("htmx:confirm", async (event) => {
  const { elt, path, question } = event.detail;
  if (!elt.dataset.counter) return;
  event.preventDefault();
  if (isBusy) return;
  isBusy = true;
  await actOnMany(path, elt.dataset, question);
  isBusy = false;
  refresh();
});

// Read a button's action when it is pressed. An update may change it before the response comes.
document.addEventListener("htmx:beforeRequest", ({ detail: { elt, xhr, requestConfig } }) => {
  const { done, reload } = elt.dataset, pressed = performance.now();
  plan(SOONEST); // no update may change the button between two quick clicks
  xhr.addEventListener("loadend", () => {
    if (reload !== undefined) return location.reload();
    const answer = outcome(xhr.status, xhr.responseText);
    const stillRuns = requestConfig.path.endsWith("/cancel") && answer.state === "running";
    say(answer.problem ?? (stillRuns ? "Asked it to stop. It is still running." : `${done}.`), Boolean(answer.problem));
    setTimeout(refresh, pressed + DOUBLE_CLICK - performance.now());
  });
});

// A signal's value is read as `tarry signal` reads it. JSON is passed on as text, so no digit is lost.

function asJson(text) {
  const word = text.trim().toLowerCase();
  if (word === "" || word === "none") return "null";
  if (["true", "false", "null"].includes(word)) return word;
  try {
    JSON.parse(text);
    return text;
  } catch {
    return /^[{["]/.test(word) ? null : JSON.stringify(text);
  }
}

async function sendSignal(form) {
  const name = form.elements.signal.value.trim(), value = asJson(form.elements.value.value);
  if (value === null) return say("Not sent: the value looks like JSON, but is not.", true);
  const body = `{"name":${JSON.stringify(name)},"value":${value}}`;
  const answer = await request(form.dataset.signal, { method: "POST", headers: { "content-type": "application/json" }, body });
  say(answer.problem ?? `Sent ${name}.`, Boolean(answer.problem));
  if (!answer.problem) form.elements.signal.value = form.elements.value.value = "";
}

async function setLimit(form) {
  const count = form.elements.count.valueAsNumber;
  const answer = await request(withParameter(form.dataset.count, "count", count), { method: "POST" });
  say(answer.problem ?? `Set to ${number(count)}.`, Boolean(answer.problem));
  if (!answer.problem) form.reset();
}

document.addEventListener("submit", async (event) => {
  const form = event.target, send = form.dataset.signal ? sendSignal : form.dataset.count && setLimit;
  if (!send) return;
  event.preventDefault();
  if ("sending" in form) return;
  form.sending = true; // or a double click would send two
  await send(form);
  delete form.sending;
  refresh();
});

// A link with a token signs in with it, also if the viewer is signed in with another.

async function followLink() {
  const token = new URLSearchParams(location.hash.slice(1)).get("token");
  if (!token) return;
  history.replaceState(null, "", location.pathname + location.search);
  if (!document.body.dataset.login) return;
  const answer = await request(document.body.dataset.login, { method: "POST", body: new URLSearchParams({ token }) });
  if (answer.problem) say(`The link did not sign you in: ${answer.error}.`, true);
  else location.reload();
}
addEventListener("hashchange", followLink);
followLink();
