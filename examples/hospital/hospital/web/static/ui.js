// Building blocks of the screens. Text from the server is only ever set as text, never as HTML.
import { call } from "./api.js";

export const $ = (selector) => document.querySelector(selector);

export function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children.flat().filter((child) => child || child === 0));
  return made;
}

export const problem = (text) => element("div", { className: "problem" }, text);
export const button = (text, onclick) => element("button", { className: "plain", onclick }, text);
export const warn = (...parts) => $("#alert").replaceChildren(...parts);
export const minute = (time) => time.slice(0, 16).replace("T", " ");
export const dayAfter = (day, days) => new Date(Date.parse(day) + days * 864e5).toISOString().slice(0, 10);

// `columns` maps each title to a function of the row. Rows that are the same stay, and keep the focus.
export function fill(selector, rows, columns, none) {
  const table = $(selector);
  const titles = Object.keys(columns);
  const cell = (row, title) => {
    const made = element("td", {}, columns[title](row));
    made.dataset.title = title;
    return made;
  };
  const old = new Map([...table.rows].map((line) => [line.source, line]));
  const line = (source, cells) => old.get(source) ?? element("tr", { source }, cells());
  const lines = rows.map((row) => line(JSON.stringify(row), () => titles.map((title) => cell(row, title))));
  lines.unshift(rows.length
    ? line("titles", () => titles.map((title) => element("th", {}, title)))
    : line(none, () => element("td", {}, none)));
  for (const gone of [...table.rows].filter((row) => !lines.includes(row))) gone.remove();
  lines.forEach((row, at) => table.rows[at] === row || table.insertBefore(row, table.rows[at] ?? null));
}

// A plain link would leave the page for the text of an error.
export function download(url, name) {
  async function onclick(event) {
    event.preventDefault();
    link.nextElementSibling?.remove(); // an earlier error
    try {
      const href = URL.createObjectURL(await call("GET", url));
      element("a", { href, download: name }).click();
      setTimeout(() => URL.revokeObjectURL(href), 60_000);
    } catch (error) {
      link.after(problem(error.message));
    }
  }
  const link = element("a", { href: url, onclick }, name);
  return link;
}

export const isActive = (job) => job && !["succeeded", "failed", "cancelled"].includes(job.state);

// `done` is what to show for a job that has succeeded.
export function describe({ state, progress, problem: why }, done) {
  if (state === "succeeded") return done;
  if (state === "cancelled") return problem("An admin cancelled this.");
  if (why) return problem(`${why} ${state === "failed" ? "It will not be tried again." : "It will be tried again."}`);
  if (state !== "running") return "Waiting for its turn";
  if (!progress?.total) return "Running";
  const bar = element("progress", { max: progress.total, value: progress.done, ariaLabel: "Progress" });
  return [`${progress.message} ${progress.done.toLocaleString()} of ${progress.total.toLocaleString()}`, bar];
}

// Shows what `action` returns or throws below the form. Then the screen loads its data again.
export function onSubmit(form, action) {
  const [submit, output] = [form.querySelector("button"), form.querySelector("output")];
  const explain = ({ loc, msg }) => {
    const label = form.elements[loc[1]]?.labels[0].firstChild.textContent.trim();
    return label ? `${label}: ${msg}` : msg;
  };
  form.onsubmit = async (event) => {
    event.preventDefault();
    submit.disabled = true;
    output.replaceChildren();
    try {
      output.append(await action(Object.fromEntries(new FormData(form))) ?? "");
    } catch (error) {
      output.append(problem(error.fields?.map(explain).join("\n") ?? error.message));
    }
    submit.disabled = false;
    dispatchEvent(new Event("refresh"));
  };
}

// Opens a form's dialog, with `about` below its title. What `action` returns is shown on the page.
export function ask(form, about, values, action) {
  const dialog = form.parentElement;
  form.querySelector("p").textContent = about;
  form.querySelector("output").replaceChildren();
  form.querySelector("[type=button]").onclick = () => dialog.close();
  for (const field of form.querySelectorAll("input")) field.value = values[field.name];
  onSubmit(form, async (fields) => {
    const done = await action(fields);
    dialog.close();
    $("section:not([hidden]) output")?.replaceChildren(done);
  });
  dialog.showModal();
}
