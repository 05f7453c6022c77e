// Signing in and out, and keeping the screen that the address names up to date.
import { call, session } from "./api.js";
import clinic from "./clinic.js";
import office from "./office.js";
import { $, button, warn } from "./ui.js";

const screens = { ...clinic, ...office };
const HOW = ' To sign in, open a link that "make serve" printed.';
let timer;
let queue = Promise.resolve();

function current() {
  const name = location.hash.slice(2);
  return Object.hasOwn(screens, name) && !$(`nav [href="#/${name}"]`).hidden ? name : "book";
}

// One load at a time, so that an old answer never replaces a newer one.
function refresh() {
  queue = queue.then(async () => {
    clearTimeout(timer);
    if (!session.user || document.hidden) return;
    let isBusy = false;
    try {
      isBusy = await screens[current()]();
      if (session.user) warn();
    } catch (error) {
      if (session.user) warn(`${error.message} What you see may be missing or out of date.`);
    }
    timer = setTimeout(refresh, isBusy ? 700 : 5000);
  });
}

function show() {
  for (const section of document.querySelectorAll("section")) section.hidden = section.id !== current();
  for (const link of $("nav").children) link.ariaCurrent = link.hash === `#/${current()}` ? "page" : null;
  for (const output of document.querySelectorAll("output")) output.replaceChildren();
  refresh();
}

// Patients' data must not stay on the screen of a user who has gone.
session.onEnd = (...why) => {
  session.user = null;
  for (const part of document.querySelectorAll("main, nav, #user, #sign-out")) part.remove();
  warn(...why, " ", button("Reload", () => location.reload()));
};

// The second click of a double click would meet a form that the first has already sent.
addEventListener("click", (event) => {
  if (event.detail > 1 && event.target.closest("button")) {
    event.preventDefault();
    event.stopPropagation();
  }
}, true);

// Other tabs of this browser share the cookie, so they check at once whether it is still theirs.
const tabs = new BroadcastChannel("session");
tabs.onmessage = () => session.user && call("POST", "/session").catch(() => {});

$("#sign-out").onclick = () => call("DELETE", "/session").then(() => {
  tabs.postMessage(null);
  session.onEnd("You have signed out.", HOW);
}, (error) => session.user && warn(`You are still signed in. ${error.message}`));

// A sign-in link has its token after the #, which browsers keep out of requests and logs.
const token = () => location.hash.match(/^#([\w-]+)$/)?.[1];
onhashchange = () => (token() || !session.user ? location.reload() : show());
addEventListener("refresh", refresh);
addEventListener("visibilitychange", refresh);

try {
  session.user = await call("POST", "/session", null, token() ? { Authorization: `Bearer ${token()}` } : {});
  const { name, branch, rights } = session.user;
  if (token()) history.replaceState(null, "", "#/book");
  tabs.postMessage(null);
  $("#user").textContent = `${name}, ${branch}`;
  for (const link of $("nav").children) link.hidden = !rights.includes(link.dataset.needs);
  $("#loading").remove();
  $("nav").hidden = $("#sign-out").hidden = false;
  show();
} catch (error) {
  if (error.status !== 401) session.onEnd(error.message);
  else session.onEnd(token() ? "This sign-in link is not valid." : error.message, HOW);
}
