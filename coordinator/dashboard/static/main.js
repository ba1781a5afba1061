// Polls the coordinator while the page is in sight, and hands each panel its part.

import { Refusal, keys, read } from "./api.js";
import { Autoscaler } from "./autoscaler.js";
import { Charts } from "./charts.js";
import { byId, setText } from "./dom.js";
import { Flow } from "./flow.js";
import { Pool } from "./pools.js";
import { Requests } from "./requests.js";
import { Summary, showHealth } from "./summary.js";
import { Teams } from "./teams.js";
import { setUpTrial } from "./trial.js";

const POLL_MS = 1000;
// Often enough to keep the tab's title true.
const HIDDEN_POLL_MS = 15_000;

const pools = [new Pool("prompt"), new Pool("decode")];
const [summary, flow, charts, requests] = [new Summary(), new Flow(...pools), new Charts(), new Requests()];
const [autoscaler, teams] = [new Autoscaler(), new Teams()];
let wake = () => {};

async function refresh() {
  const status = await read("admin/status");
  const [activity, listing] = await Promise.all(
    [`admin/activity?since=${charts.newest}`, `admin/requests?limit=${requests.wanted}`].map(read),
  );
  show("page");
  for (const panel of [summary, autoscaler, ...pools, flow, teams]) panel.update(status, activity);
  charts.update(activity);
  requests.update(listing, activity.targets);
}

function show(which, problem = "") {
  byId("page").hidden = which !== "page";
  byId("page").classList.toggle("stale", Boolean(problem));
  for (const controls of document.querySelectorAll("fieldset")) controls.disabled = which !== "page" || Boolean(problem);
  byId("unlock").hidden = which !== "unlock";
  byId("offline").hidden = !problem;
  setText(byId("offline"), problem);
  byId("forget-keys").hidden = which !== "page" || !(keys.get("admin") || keys.get("api"));
}

async function keepPolling() {
  for (;;) {
    let isLocked = false;
    try {
      await refresh();
    } catch (error) {
      isLocked = [401, 403].includes(error.status);
      if (isLocked) askForKey();
      else showOffline(error);
    }
    await new Promise((resolve) => {
      wake = resolve;
      if (!isLocked) setTimeout(resolve, document.hidden ? HIDDEN_POLL_MS : POLL_MS);
    });
  }
}

function askForKey() {
  show("unlock");
  showHealth("locked");
  setText(byId("unlock-error"), keys.get("admin") ? "That key is wrong." : "");
  byId("admin-key").focus();
}

function showOffline(error) {
  const cause = error instanceof Refusal ? `refused: ${error.message}` : "does not answer.";
  show(byId("page").hidden ? "" : "page", `The coordinator ${cause} Trying again.`);
  showHealth("no answer", "bad");
  for (const panel of [summary, charts, requests]) panel.showOffline();
  document.title = "no answer · kvrelay";
}

/** `kvrelay dashboard` prints a link with the key in its fragment, which is never sent to a server. */
function takeKeyFromLink() {
  const key = new URLSearchParams(location.hash.slice(1)).get("admin-key");
  if (key === null) return;
  keys.set("admin", key);
  history.replaceState(null, "", location.pathname + location.search);
  wake();
}

function setUpTheme() {
  const system = matchMedia("(prefers-color-scheme: dark)");
  const current = () => localStorage.getItem("kvrelay-theme") ?? (system.matches ? "dark" : "light");
  const apply = () => {
    document.documentElement.dataset.theme = current();
    setText(byId("theme"), current() === "dark" ? "Light" : "Dark");
  };
  byId("theme").onclick = () => {
    localStorage.setItem("kvrelay-theme", current() === "dark" ? "light" : "dark");
    apply();
  };
  system.onchange = apply;
  apply();
}

byId("unlock").onsubmit = (event) => {
  event.preventDefault();
  keys.set("admin", byId("admin-key").value);
  byId("admin-key").value = "";
  wake();
};
byId("forget-keys").onclick = () => {
  keys.forget();
  location.reload();
};
for (const name of ["cluster-changed", "visibilitychange"]) document.addEventListener(name, () => wake());
// The second click of a double click would repeat the action, or hit whatever has appeared under the pointer.
document.addEventListener(
  "click",
  (event) => {
    if (event.detail < 2 || !event.target.closest("button:not([data-part=more], #theme)")) return;
    event.preventDefault();
    event.stopPropagation();
  },
  { capture: true },
);
addEventListener("hashchange", takeKeyFromLink);
takeKeyFromLink();
setUpTheme();
setUpTrial();
keepPolling();
