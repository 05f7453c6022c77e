"use strict";

const live = document.getElementById("live");
const stale = document.getElementById("stale");
const pulse = document.getElementById("pulse");

const number = (count) => count.toLocaleString("en");
const noun = (count) => (count === 1 ? "job" : "jobs");

// Times arrive in UTC, and are shown in the viewer's zone.

const clock = { hour: "2-digit", minute: "2-digit", hourCycle: "h23" };
const forms = {
  clock: new Intl.DateTimeFormat(undefined, clock),
  seconds: new Intl.DateTimeFormat(undefined, { ...clock, second: "2-digit" }),
  day: new Intl.DateTimeFormat(undefined, { day: "numeric", month: "short" }),
  dayAndClock: new Intl.DateTimeFormat(undefined, { ...clock, day: "numeric", month: "short" }),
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

const zone = document.querySelector("[name=tz]");
if (zone) zone.value ||= forms.full.resolvedOptions().timeZone;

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

async function load(address) {
  try {
    const answer = await fetch(address, { signal: AbortSignal.timeout(60000) });
    return { answer, fresh: new DOMParser().parseFromString(await answer.text(), "text/html").getElementById("live") };
  } catch {
    return {};
  }
}

async function refresh() {
  clearTimeout(timer);
  const mine = ++latest, started = performance.now();
  const { answer, fresh } = await load(location.href);
  if (mine !== latest) return;
  const failing = "error" in live.dataset;
  if (answer?.status === 401 || (answer?.ok && failing)) return location.reload();
  const good = Boolean(answer?.ok && fresh);
  stale.hidden = good || failing;
  if (good) {
    prepare(fresh);
    Idiomorph.morph(live, [...fresh.childNodes], { morphStyle: "innerHTML", callbacks });
    htmx.process(live); // morphing may have given an old button a new address
    searchOn();
  } else {
    const why = fresh?.querySelector(".empty strong")?.textContent ?? "The dashboard is not answering";
    stale.textContent = `This page is out of date. ${why}.`;
  }
  plan(good ? Math.min(Math.max(SHARE * (performance.now() - started), SOONEST), 20000) : SOONEST);
}
plan(SOONEST);

// One request searches only so many jobs. The page asks for the next ones until it is full.

const PAGE_SIZE = 50;

async function searchOn() {
  const note = document.getElementById("searching"), mine = latest;
  if (!note) return;
  const text = note.querySelector("span"), stop = note.querySelector("button"), older = live.querySelector("[rel=next]");
  let read = Number(note.dataset.read), next = note.dataset.next;
  const total = Number(note.dataset.total);
  const end = (why) => {
    text.textContent = `The search ${why} after ${number(read)} ${noun(read)}. Older goes on from there.`;
    stop.hidden = note.querySelector("progress").hidden = true;
  };
  stop.onclick = () => end("was stopped");
  live.dataset.still = true;
  while (next && live.querySelectorAll("#results tbody tr").length < PAGE_SIZE) {
    text.textContent = `Searching: ${number(read)}${total ? ` of ${number(Math.max(total, read))}` : ""} jobs read.`;
    if (total) note.querySelector("progress").value = read / total;
    const { answer, fresh } = await load(next);
    if (mine !== latest || stop.hidden) return;
    if (!(answer?.ok && fresh)) return end("got no answer");
    prepare(fresh);
    const rows = live.querySelector("#results tbody"), more = fresh.querySelector("#searching");
    if (rows) rows.append(...fresh.querySelectorAll("#results tbody tr"));
    else live.querySelector("#results").replaceWith(fresh.querySelector("#results"));
    ({ href: older.href, hidden: older.hidden } = fresh.querySelector("[rel=next]"));
    read += Number(more?.dataset.read ?? 0);
    next = more?.dataset.next;
  }
  note.remove();
}
searchOn();

pulse.hidden = "still" in live.dataset;
pulse.addEventListener("click", () => {
  pulse.ariaPressed = String(pulse.ariaPressed === "false");
  if (pulse.ariaPressed === "true") refresh();
});

// A chart names the bar under the pointer.

function point(event) {
  const svg = event.target.closest?.(".chart svg");
  if (!svg) return;
  const chart = svg.closest(".chart"), values = svg.dataset.values.split("|");
  const box = svg.getBoundingClientRect();
  const bar = Math.floor(((event.clientX - box.left) / box.width) * values.length);
  const at = new Date(1000 * (Number(chart.dataset.start) + bar * chart.dataset.step));
  const inside = event.type === "pointermove" && bar in values;
  chart.querySelector(".readout").textContent = inside ? `${(chart.dataset.step > 60 ? forms.dayAndClock : forms.seconds).format(at)} · ${values[bar]}` : "";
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
