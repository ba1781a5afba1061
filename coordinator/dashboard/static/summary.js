// The header, the sentence on the bottleneck with the main figures, and the events.

import { KeyedList, byId, element, setText } from "./dom.js";
import { clock, count, percent } from "./format.js";

const KEPT_EVENTS = 100;
const TONES = { none: "good", idle: "idle", down: "bad", stopping: "bad" };
const ALARMS = {
  none: "",
  idle: "",
  down: "not serving",
  stopping: "shutting down",
  degraded: "no decode node",
  failing: "requests fail",
  slow: "target missed",
};
const FIGURES = [
  ["Live requests", (recent, status) => count(status.requests)],
  ["Waiting", (recent, status) => count(status.nodes.reduce((sum, node) => sum + node.waiting, status.queued_requests))],
  ["Requests/s", (recent) => count(recent.requests)],
  ["Failed", (recent) => percent(recent.requests ? recent.failures / recent.requests : null)],
  ["Output tokens/s", (recent) => count(recent.generated_tokens)],
  ["Prefix hits", (recent) => percent(recent.prefix_hits)],
  ["Drafts accepted", (recent) => percent(recent.accepted_drafts)],
];

export class Summary {
  constructor() {
    this.figures = FIGURES.map(([label]) => {
      const figure = byId("figures").appendChild(element("div"));
      figure.append(element("dt", "", label));
      return figure.appendChild(element("dd"));
    });
    this.events = [];
    this.eventList = new KeyedList(byId("events"), keyOf, makeEvent);
  }

  update(status, { recent, errors, events, version, time }) {
    const { state, sentence, advice } = status.verdict;
    const alarm = ALARMS[state] ?? `${state} bottleneck`;
    this.heardAt = time;
    document.title = [alarm, "kvrelay", status.model].filter(Boolean).join(" · ");
    setText(byId("model"), status.model);
    setText(byId("about"), `split ${status.split} · version ${version}`);
    showHealth(...(status.serving ? ["serving", "good"] : [alarm, "bad"]));
    showVerdict(TONES[state] ?? "warn", sentence, advice);
    FIGURES.forEach(([, read], place) => setText(this.figures[place], read(recent, status)));
    setText(byId("errors"), errors && state !== "failing" ? `Errors in the last 10 s: ${errors}.` : "");
    // A coordinator that has restarted no longer knows the earlier ones.
    const known = new Map([...events, ...this.events].map((event) => [keyOf(event), event]));
    this.events = [...known.values()].sort((one, other) => other.time - one.time).slice(0, KEPT_EVENTS);
    this.eventList.update(this.events);
  }

  showOffline() {
    if (!this.heardAt) return;
    showVerdict("bad", "The state of the cluster is unknown.", `The nodes are shown as of ${clock(this.heardAt)}.`);
    for (const figure of this.figures) setText(figure, count(null));
    setText(byId("errors"), "");
  }
}

const keyOf = (event) => `${event.time} ${event.text}`;

function showVerdict(tone, sentence, advice) {
  byId("verdict").dataset.tone = tone;
  setText(byId("sentence"), sentence);
  setText(byId("advice"), advice);
}

export function showHealth(text, tone = "") {
  setText(byId("health"), text);
  byId("health").className = `pill ${tone}`;
}

function makeEvent(event) {
  const root = element("li");
  root.append(element("time", "", clock(event.time)), element("bdi", event.is_fault ? "error" : "", event.text));
  return { root, update() {} };
}
