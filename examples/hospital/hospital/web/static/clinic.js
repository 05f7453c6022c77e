// The screens of the front desk. Each `load` draws its screen, and says if a job is still active.
import { call, query, session } from "./api.js";
import { $, ask, button, dayAfter, describe, fill, isActive, minute, onSubmit, problem } from "./ui.js";

const { book, search, lookup, move, cancel, doctor: doctorForm } = document.forms;
const when = ({ day, slot }) => `${day} at ${slot.slice(0, 5)}`;

// Keeps the user's choice. If that is no longer offered, nothing is chosen.
function offer(select, choices) {
  if (select.source === JSON.stringify(choices)) return;
  select.source = JSON.stringify(choices);
  const { value } = select;
  select.replaceChildren(...choices.map(([key, text]) => new Option(text, key, false, `${key}` === value)));
}

async function offerDoctors(select, first) {
  const doctors = await call("GET", "/doctors");
  offer(select, [["", first], ...doctors.map(({ id, name, specialty }) => [id, `${name} (${specialty})`])]);
  return new Map(doctors.map(({ id, name }) => [id, name]));
}

// `own` is the appointment that is being moved, whose slot is free for it.
async function offerSlots(form, doctorId, own) {
  const day = form.day.value;
  const asking = (form.asking = doctorId && day && call("GET", `/doctors/${doctorId}/slots?day=${day}`));
  let [slots, first] = [[], "Choose a doctor and a day first"];
  try {
    if (asking) {
      slots = [...await asking, ...(own?.day === day ? [own.slot] : [])].sort();
      first = slots.length ? "Choose a free time" : "No time is free on this day";
    }
  } catch (error) {
    first = error.message;
  }
  if (form.asking === asking) offer(form.elements.slot, [["", first], ...slots.map((slot) => [slot, slot.slice(0, 5)])]);
}

book.doctor_id.onchange = book.day.onchange = () => offerSlots(book, book.doctor_id.value);

onSubmit(book, async (fields) => {
  const booked = await call("POST", "/appointments", { ...fields, patient_number: fields.patient_number || null });
  book.patient.value = book.email.value = book.patient_number.value = "";
  return `Booked ${booked.patient} for ${when(booked)}.`;
});

async function loadBook() {
  book.day.defaultValue = dayAfter(session.user.today, 1);
  await offerDoctors(book.doctor_id, "Choose a doctor");
  await offerSlots(book, book.doctor_id.value);
  const emails = await call("GET", "/emails");
  fill("#emails", emails, {
    Asked: ({ job }) => minute(job.at),
    To: ({ to }) => to,
    Subject: ({ subject }) => subject,
    State: ({ job }) => describe(job, "Sent"),
  }, "None in the last week.");
  return emails.some(({ job }) => isActive(job));
}

let filter = { page: 0 };

onSubmit(search, async (fields) => {
  const wanted = { ...fields, patient: fields.patient.trim(), page: 0 };
  await call("GET", `/appointments?${query(wanted)}`); // so that a mistake is shown at the form
  filter = wanted;
});

for (const [id, step] of [["#earlier", -1], ["#later", 1]]) {
  $(id).onclick = () => {
    filter.page = Math.max(filter.page + step, 0);
    dispatchEvent(new Event("refresh"));
  };
}

async function startMove(appointment) {
  const { id, version, doctor_id } = appointment;
  offer(move.elements.slot, [[appointment.slot, appointment.slot.slice(0, 5)]]);
  ask(move, `${appointment.patient}, ${when(appointment)}`, appointment, async (fields) => {
    const moved = await call("PUT", `/appointments/${id}`, { ...fields, version });
    if (moved.version === version) return "Nothing was changed, so no email is sent.";
    return `${moved.patient} now comes on ${when(moved)}, and gets an email.`;
  });
  move.day.onchange = () => offerSlots(move, doctor_id, appointment);
  await move.day.onchange();
}

function startCancel(appointment) {
  ask(cancel, `${appointment.patient}, ${when(appointment)}`, {}, async () => {
    await call("DELETE", `/appointments/${appointment.id}?version=${appointment.version}`);
    return `Cancelled. ${appointment.patient} gets an email.`;
  });
}

async function loadAppointments() {
  const { today } = session.user;
  search.start.defaultValue = today;
  const names = await offerDoctors(search.doctor_id, "Any doctor");
  const found = await call("GET", `/appointments?${query(filter)}`);
  fill("#found", found.map((row) => ({ ...row, doctor: names.get(row.doctor_id) })), {
    When: when,
    Patient: ({ patient }) => patient,
    Number: ({ patient_number }) => patient_number,
    Doctor: ({ doctor }) => doctor,
    "": (row) => row.day >= today && [button("Move", () => startMove(row)), " ", button("Cancel", () => startCancel(row))],
  }, "No appointment was found.");
  $("#earlier").hidden = !filter.page;
  $("#later").hidden = found.length < 50;
}

function startEdit(doctor) {
  ask(doctorForm, doctor.name, doctor, async (fields) => {
    await call("PUT", `/doctors/${doctor.id}`, { ...fields, version: doctor.version });
    return `Saved ${fields.name}.`;
  });
}

async function loadDoctors() {
  fill("#doctor-list", await call("GET", "/doctors"), {
    Name: ({ name }) => name,
    Specialty: ({ specialty }) => specialty,
    Appointments: ({ appointments }) => appointments,
    "": (doctor) => session.user.rights.includes("admin") && button("Edit", () => startEdit(doctor)),
  }, "This branch has no doctors.");
}

onSubmit(lookup, async ({ id }) => {
  $("#coverage").replaceChildren(); // never show one patient's answer for another
  const { insurance, referral } = await call("GET", `/patients/${Number(id)}/coverage`);
  fill("#coverage", [["Insurance", insurance], ["Referral", referral]], {
    [`Patient ${id}`]: ([topic]) => topic,
    Answer: ([, answer]) => (answer ? answer.value ?? "None is on record." : "Not known"),
    "As of": ([, answer]) => (answer?.current ? minute(answer.at) : problem(
      `The central API gave no answer.${answer ? ` This is the last known value, from ${minute(answer.at)}.` : ""}`)),
  });
});

export default { book: loadBook, appointments: loadAppointments, doctors: loadDoctors, patient: async () => false };
