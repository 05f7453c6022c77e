// The screens whose work is done by jobs. Each `load` draws its screen, and says if a job is still active.
import { call, query, session } from "./api.js";
import { $, dayAfter, describe, download, element, fill, isActive, minute, onSubmit, problem } from "./ui.js";

const { export: exporting, pay, results, roster } = document.forms;
const baht = (satang) => (satang / 100).toLocaleString("en", { minimumFractionDigits: 2 });

// Leaving the password out is a choice. An empty box never means it.
exporting.kind.onchange = () => (exporting.password.disabled = exporting.kind.value !== "protected");

onSubmit(exporting, async ({ kind, ...fields }) => {
  const { duplicate } = await call("POST", "/exports/appointments", { ...fields, format: kind === "csv" ? kind : "pdf" });
  return duplicate ? "This export is already being made." : "Your export is in the list below.";
});

async function loadExports() {
  exporting.start.defaultValue = dayAfter(session.user.today, -31);
  exporting.end.defaultValue = session.user.today;
  const exports = await call("GET", "/exports");
  fill("#my-exports", exports, {
    Asked: ({ job }) => minute(job.at),
    Days: ({ start, end }) => `${start} to ${end}`,
    Format: (row) => `${row.format.toUpperCase()}${row.protected ? " with a password" : ", not protected"}`,
    File: ({ job, name }) => describe(job, download(`/jobs/${job.id}/file`, name)),
    Email: ({ email }) => email && describe(email, "Sent"),
  }, "You have no exports from the last week.");
  return exports.some(({ job, email }) => isActive(job) || isActive(email));
}

onSubmit(pay, async ({ wait }) => {
  await call("POST", "/bank/payments", { wait: Number(wait) });
  return "The file is in the list below.";
});

onSubmit(results, async ({ file, ...options }) => {
  await call("POST", `/bank/results?${query({ ...options, name: file.name })}`, file);
  results.reset(); // the next file is no correction, unless the user says so again
  return "The report is in the list below.";
});

function fileState({ job, withdrawn, unanswered, due }) {
  if (job) return describe(job);
  if (withdrawn) return problem("Withdrawn. Its payments without a result became pending again. Ask the bank before you send them again.");
  return unanswered ? `Waiting for results: ${unanswered}, until ${minute(due)}` : "Every payment has its result.";
}

function remark({ sheet, line, message }) {
  const place = [sheet && `Sheet "${sheet}"`, line && `${sheet ? "row" : "Line"} ${line}`].filter(Boolean).join(", ");
  return place ? `${place}: ${message}` : message;
}

function summary({ imported, corrected, unchanged, problems, skipped }) {
  if (problems.length) return problem(["Nothing was imported.", ...problems.map(remark)].join("\n"));
  const counts = `Imported ${imported}. Corrected ${corrected}. Known already: ${unchanged}.`;
  return [counts, ...skipped.map((one) => element("div", {}, `Skipped. ${remark(one)}`))];
}

$("#sample").append("To try it, make a payment file and import ", download("/bank/sample-results.csv", "sample-results.csv"));

async function loadBank() {
  const { pending, making, files, imports, payments } = await call("GET", "/bank");
  $("#pending").textContent = `Pending payments: ${pending}.`;
  fill("#files", [...making.map((job) => ({ job })), ...files], {
    Made: ({ job, made_at }) => minute(made_at ?? job.at),
    File: ({ id, name }) => name && download(`/bank/files/${id}`, name),
    Payments: (file) => file.payments,
    Baht: ({ satang }) => satang && baht(satang),
    State: fileState,
  }, "No file has been made yet.");
  fill("#imports", imports, {
    Uploaded: ({ job }) => minute(job.at),
    File: ({ name }) => name,
    Report: ({ job, report }) => describe(job, report && summary(report)),
  }, "No file was uploaded in the last week.");
  fill("#payments", payments, {
    Reference: ({ reference }) => reference,
    Payee: ({ payee }) => payee,
    Baht: ({ satang }) => baht(satang),
    State: ({ status, settled_on, sent_on }) =>
      status === "pending" ? `pending${sent_on ? `, first sent ${sent_on}` : ""}` : `${status} ${settled_on ?? sent_on ?? ""}`,
    Note: ({ note }) => note,
  }, "There are no payments.");
  return [...making, ...imports.map(({ job }) => job)].some(isActive);
}

onSubmit(roster, async () => {
  const { duplicate } = await call("POST", "/roster");
  return duplicate ? "The roster is already being sent." : "The roster is in the list below.";
});

async function loadRoster() {
  const rosters = await call("GET", "/roster");
  fill("#rosters", rosters, {
    Started: ({ job }) => minute(job.at),
    State: ({ job, name, mine }) => describe(job, ["Sent ", mine ? download(`/jobs/${job.id}/file`, name) : name]),
  }, "No roster was started in the last week.");
  fill("#transfers", await call("GET", "/transfers"), {
    Time: ({ at }) => minute(at),
    File: ({ name }) => name,
    Rows: ({ rows }) => rows.toLocaleString(),
    "Started by": ({ starter }) => starter ?? "The schedule",
    Outcome: ({ error }) => (error ? problem(error) : "Arrived"),
  }, "Nothing has been sent yet.");
  return rosters.some(({ job }) => isActive(job));
}

export default { exports: loadExports, bank: loadBank, roster: loadRoster };
