// Text from the server is only ever set as text, never as HTML.
const element = (tag, properties) => Object.assign(document.createElement(tag), properties);
const { book, export: exporting } = document.forms;

async function call(method, url, body, headers = {}) {
  if (body && !(body instanceof File)) {
    [body, headers] = [JSON.stringify(body), { "Content-Type": "application/json" }];
  }
  const response = await fetch(url, { method, body, headers });
  const answer = await response.json().catch(() => ({ detail: response.statusText }));
  if (response.ok) return answer;
  const { detail } = answer;
  throw new Error(Array.isArray(detail) ? detail.map(explain).join("\n") : detail);
}

const explain = ({ loc, msg }) => [...loc.slice(1), msg.replace("Value error, ", "")].join(": ");

// Shows a job's progress, and gives its result.
function follow(job, show) {
  const [bar, words] = [element("progress", { ariaLabel: "Progress" }), element("span")];
  show(bar, words);
  return new Promise((resolve, reject) => {
    const events = new EventSource(`${job.url}/events`);
    events.onerror = () => {
      if (events.readyState === EventSource.CLOSED) reject(new Error("The connection to the job was lost."));
    };
    events.onmessage = ({ data }) => {
      const { state, ended, progress, error, result } = JSON.parse(data);
      if (progress?.total) bar.value = progress.fraction;
      words.textContent = describe(state, progress);
      if (ended || error) events.close();
      if (error) reject(new Error(error));
      else if (ended) resolve(result);
    };
  });
}

function describe(state, progress) {
  if (state === "scheduled") return "Waiting to try again";
  if (state !== "running") return "Waiting for a worker";
  if (!progress?.total) return "Running";
  return `${progress.message} ${progress.done.toLocaleString()} of ${progress.total.toLocaleString()}`;
}

async function offerFile(job, show, text) {
  const file = await follow(job, show);
  show(text, element("a", { href: `${job.url}/file`, textContent: file.name }));
}

const actions = {
  async book(fields, show) {
    const { patient, day, slot } = await call("POST", "/appointments", fields);
    show(`Booked ${patient} for ${day} at ${slot.slice(0, 5)}.`);
  },
  async export(fields, show) {
    const body = { ...fields, password: fields.password || null };
    await offerFile(await call("POST", "/exports/appointments", body), show, "Emailed to you: ");
  },
  async payments(_, show) {
    await offerFile(await call("POST", "/bank/payments"), show, "Ready: ");
  },
  async roster(_, show) {
    await offerFile(await call("POST", "/roster"), show, "Sent: ");
  },
  async results({ file, date_order }, show) {
    const query = date_order && `?date_order=${date_order}`;
    const report = await follow(await call("POST", `/bank/results${query}`, file), show);
    const lines = report.problems.map(({ line, message }) => `Line ${line}: ${message}`);
    if (lines.length) throw new Error(["Nothing was imported.", ...lines].join("\n"));
    show(`Imported ${report.imported}. Known already: ${report.unchanged}.`);
  },
};

for (const form of document.forms) {
  const [button, status] = [form.querySelector("button"), form.querySelector("[role=status]")];
  const show = (...parts) => status.replaceChildren(...parts);
  form.onsubmit = async (event) => {
    event.preventDefault();
    button.disabled = true;
    show();
    try {
      await actions[form.id](Object.fromEntries(new FormData(form)), show);
    } catch (error) {
      show(element("span", { className: "problem", textContent: error.message }));
    }
    button.disabled = false;
  };
}

// A sign-in link has its token after the #, which browsers keep out of requests and logs.
const token = location.hash.slice(1);
history.replaceState(null, "", location.pathname);
onhashchange = () => location.reload();
const headers = token ? { Authorization: `Bearer ${token}` } : {};
const user = await call("POST", "/session", null, headers).catch(() => null);

if (user) {
  const day = (offset) => new Date(Date.parse(user.today) + offset * 864e5);
  book.day.valueAsDate = day(1);
  exporting.start.valueAsDate = day(-31);
  exporting.end.valueAsDate = day(0);
  for (const { id, name, specialty } of await call("GET", "/doctors")) {
    book.doctor_id.append(new Option(`${name} (${specialty})`, id));
  }
  document.querySelector("#user").textContent = `${user.name}, ${user.branch}`;
  for (const part of document.querySelectorAll("[data-needs]")) {
    part.hidden = !user.rights.includes(part.dataset.needs);
  }
} else {
  document.querySelector("#signed-out").hidden = false;
}
