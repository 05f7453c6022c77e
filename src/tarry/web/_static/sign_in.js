const form = document.querySelector("form");

form.addEventListener("submit", async (event) => {
  event.preventDefault();
  const say = (text) => (form.querySelector("[role=alert]").textContent = text);
  try {
    const answer = await fetch(form.action, { method: "POST", body: new URLSearchParams(new FormData(form)) });
    if (answer.ok) location.reload();
    else say(`Refused: ${(await answer.json()).error}.`);
  } catch {
    say("The dashboard is not answering.");
  }
});

// The link that `tarry dashboard` prints carries the token in its fragment.
function followLink() {
  const token = new URLSearchParams(location.hash.slice(1)).get("token");
  if (!token) return;
  history.replaceState(null, "", location.pathname + location.search);
  form.token.value = token;
  form.requestSubmit();
}
addEventListener("hashchange", followLink);
followLink();
