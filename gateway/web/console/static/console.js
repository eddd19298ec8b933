// Every page works without this. It keeps live figures fresh, and adds three keys to the worklist.
"use strict";

async function current() {
  const response = await fetch(location.href, { redirect: "error" });
  if (!response.ok) throw new Error(response.statusText);
  return new DOMParser().parseFromString(await response.text(), "text/html");
}

async function keepLive() {
  if (!document.hidden) {
    const fresh = await current().catch(() => null);
    if (fresh) document.querySelector("[data-live]").replaceWith(fresh.querySelector("[data-live]"));
    document.querySelector("[data-offline]").hidden = Boolean(fresh);
  }
  setTimeout(keepLive, 5000);
}

// Each look at a patient is audited, so the pauses grow. A note being typed is never thrown away.
async function awaitResult(pause) {
  const fresh = await current().catch(() => null);
  const typing = [...document.querySelectorAll("textarea, input:not([type=hidden])")].some((box) => box.value);
  if (fresh && !fresh.querySelector("[data-await]") && !typing) location.reload();
  else setTimeout(awaitResult, pause * 2, pause * 2);
}

if (document.querySelector("[data-live]")) setTimeout(keepLive, 5000);
if (document.querySelector("[data-await]")) setTimeout(awaitResult, 1000, 1000);

document.addEventListener("keydown", (event) => {
  if (event.target.matches("input, select, textarea") || event.ctrlKey || event.metaKey || event.altKey) return;
  const rows = [...document.querySelectorAll(".worklist tbody a")];
  const at = rows.indexOf(document.activeElement);
  const target = { "/": document.querySelector("[type=search]"), j: rows[at + 1], k: rows[at - 1] }[event.key];
  if (target) {
    event.preventDefault();
    target.focus();
  }
});
