"use strict";

const live = document.getElementById("live");
const stale = document.getElementById("stale");
const pulse = document.getElementById("pulse");
const toast = document.getElementById("toast");

if (location.hash.startsWith("#token=")) history.replaceState(null, "", location.pathname + location.search);

// Times arrive in UTC, and are shown in the viewer's zone.

const clock = { hour: "2-digit", minute: "2-digit", hourCycle: "h23" };
const forms = {
  clock: new Intl.DateTimeFormat(undefined, clock),
  seconds: new Intl.DateTimeFormat(undefined, { ...clock, second: "2-digit" }),
  full: new Intl.DateTimeFormat(undefined, { ...clock, second: "2-digit", day: "numeric", month: "short", year: "numeric" }),
  title: new Intl.DateTimeFormat(undefined, { dateStyle: "full", timeStyle: "long" }),
};

function prepare(root) {
  for (const time of root.querySelectorAll("time")) {
    const at = new Date(time.dateTime);
    time.title = forms.title.format(at);
    if (time.dataset.form !== "title") time.textContent = forms[time.dataset.form].format(at);
  }
  // A phone shows rows as cards, where each cell needs its column's title.
  for (const cell of root.querySelectorAll("td:not(.do)")) {
    cell.dataset.title = cell.closest("table").tHead.rows[0].cells[cell.cellIndex].textContent;
    if (!cell.textContent.trim()) cell.classList.add("nil");
  }
}
prepare(document);

// Updates are morphed into the page, which keeps the focus and what the viewer has unfolded.

const SOONEST = 2000;
const SHARE = 40; // wait this many times as long as an update took, to limit the load on the store
let timer;

const isTyped = (name, node) => name === "value" && node.matches("form input") && node.value;
const callbacks = { beforeAttributeUpdated: (name, node) => name !== "open" && !isTyped(name, node) };

function plan(pause) {
  clearTimeout(timer);
  timer = setTimeout(tick, pause);
}

function tick() {
  const aiming = "steady" in live.dataset && live.querySelector("tbody:hover") && matchMedia("(hover: hover)").matches;
  const selecting = !getSelection().isCollapsed;
  const off = pulse.ariaPressed === "false" || "still" in live.dataset;
  if (off || document.hidden || aiming || selecting) plan(500);
  else refresh();
}

let latest = 0;

async function refresh() {
  clearTimeout(timer);
  const mine = ++latest, started = performance.now();
  let answer, fresh;
  try {
    answer = await fetch(location.href, { signal: AbortSignal.timeout(60000) });
    fresh = new DOMParser().parseFromString(await answer.text(), "text/html").getElementById("live");
  } catch {
    answer = null;
  }
  if (mine !== latest) return;
  const failing = "error" in live.dataset;
  if (answer?.status === 401 || (answer?.ok && failing)) return location.reload();
  const good = Boolean(answer?.ok && fresh);
  stale.hidden = good || failing;
  if (good) {
    prepare(fresh);
    Idiomorph.morph(live, [...fresh.childNodes], { morphStyle: "innerHTML", callbacks });
    htmx.process(live); // morphing may have given an old button a new address
  } else {
    const why = fresh?.querySelector(".empty strong")?.textContent ?? "The dashboard is not answering";
    stale.textContent = `This page is out of date. ${why}.`;
  }
  plan(good ? Math.min(Math.max(SHARE * (performance.now() - started), SOONEST), 20000) : SOONEST);
}
plan(SOONEST);

pulse.hidden = "still" in live.dataset;
pulse.addEventListener("click", () => {
  pulse.ariaPressed = String(pulse.ariaPressed === "false");
  if (pulse.ariaPressed === "true") refresh();
});

// Buttons post to the API.

let toastTimer;

function say(text, bad = false) {
  toast.textContent = text;
  toast.className = bad ? "bad" : "";
  clearTimeout(toastTimer);
  toastTimer = setTimeout(() => (toast.textContent = ""), bad ? 15000 : 6000);
}

function parse(text) {
  try {
    return JSON.parse(text);
  } catch {
    return { error: "no usable answer came, so it may or may not have been done" };
  }
}

// A bulk action takes several requests. Each response says where the next one continues.
async function finish(address, done, answer) {
  let changed = 0, skipped = 0;
  while (!answer.error) {
    changed += answer.changed;
    skipped += answer.skipped;
    const jobs = `${changed.toLocaleString("en")} job${changed === 1 ? "" : "s"}`;
    const summary = done.replace("{n}", jobs) + (skipped ? `, and skipped ${skipped}` : "");
    say(summary + (answer.next ? " so far; keep this page open…" : "."));
    if (!answer.next) return;
    const url = new URL(address, location.href);
    url.searchParams.set("before", answer.next);
    answer = parse(await fetch(url, { method: "POST" }).then((r) => r.text(), () => ""));
  }
  say(`Stopped after ${changed}: ${answer.error}.`, true);
}

// Read a button's action when it is pressed. An update may change it before the response comes.
document.addEventListener("htmx:beforeRequest", ({ detail: { elt, xhr, requestConfig } }) => {
  const { done, reload } = elt.dataset;
  xhr.addEventListener("loadend", async () => {
    if (reload !== undefined) return location.reload();
    const answer = parse(xhr.responseText);
    if (answer.error) say(`Not done: ${answer.error}.`, true);
    else if ("changed" in answer) await finish(requestConfig.path, done, answer);
    else say(`${done}.`);
    refresh();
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

document.addEventListener("submit", async (event) => {
  const form = event.target;
  if (!form.dataset.signal) return;
  event.preventDefault();
  const name = form.elements.signal.value.trim(), value = asJson(form.elements.value.value);
  if (value === null) return say("Not sent: the value looks like JSON, but is not.", true);
  if ("sending" in form) return;
  form.sending = true; // or a double click would send two
  const body = `{"name":${JSON.stringify(name)},"value":${value}}`;
  const sent = fetch(form.dataset.signal, { method: "POST", headers: { "content-type": "application/json" }, body });
  const answer = parse(await sent.then((r) => r.text(), () => ""));
  delete form.sending;
  if (answer.error) return say(`Not sent: ${answer.error}.`, true);
  say(`Sent ${name}.`);
  form.elements.signal.value = form.elements.value.value = "";
  refresh();
});

document.addEventListener("submit", async (event) => {
  const form = event.target;
  if (!form.dataset.count) return;
  event.preventDefault();
  const count = form.elements.count.valueAsNumber;
  const sent = fetch(`${form.dataset.count}?count=${count}`, { method: "POST" });
  const answer = parse(await sent.then((r) => r.text(), () => ""));
  say(answer.error ? `Not done: ${answer.error}.` : `Set to ${count}.`, Boolean(answer.error));
  form.reset();
  refresh();
});

// A chart names the bar under the pointer.

function point(event) {
  const svg = event.target.closest?.(".chart svg");
  if (!svg) return;
  const chart = svg.closest(".chart"), values = svg.dataset.values.split("|").slice(0, -1);
  const box = svg.getBoundingClientRect();
  const bar = Math.floor(((event.clientX - box.left) / box.width) * values.length);
  const at = new Date(1000 * (Number(chart.dataset.start) + bar * chart.dataset.step));
  const inside = event.type === "pointermove" && bar in values;
  chart.querySelector(".readout").textContent = inside ? `${forms.seconds.format(at)} · ${values[bar]}` : "";
}
document.addEventListener("pointermove", point);
document.addEventListener("pointerout", point);

document.addEventListener("keydown", (event) => {
  const search = document.querySelector("[type=search]");
  if (event.key !== "/" || !search || event.target.matches("input, select")) return;
  event.preventDefault();
  search.focus();
});

// On a phone the page links are in one row, which may be wider than the screen.
const here = document.querySelector(".side [aria-current]");
if (here) here.parentElement.scrollLeft = here.offsetLeft - innerWidth / 3;
