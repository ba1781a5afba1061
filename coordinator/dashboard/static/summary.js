// The header, the sentence on the bottleneck with the main figures, and the events.

import { KeyedList, byId, element, setText } from "./dom.js";
import { clock, count, percent } from "./format.js";

const TONES = { none: "good", idle: "idle", down: "bad" };
const FIGURES = [
  ["Live requests", (recent, status) => count(status.requests)],
  ["Requests/s", (recent) => count(recent.requests)],
  ["Failed", (recent) => percent(recent.requests ? recent.failures / recent.requests : null)],
  ["Output tokens/s", (recent) => count(recent.generated_tokens)],
  ["Prefix hits", (recent) => percent(recent.prefix_hits)],
];

export class Summary {
  constructor() {
    this.figures = FIGURES.map(([label]) => {
      const figure = byId("figures").appendChild(element("div"));
      figure.append(element("dt", "", label));
      return figure.appendChild(element("dd"));
    });
    this.events = new KeyedList(byId("events"), (event) => `${event.time} ${event.text}`, makeEvent);
  }

  update(status, { verdict, recent, events, version }) {
    const tone = TONES[verdict.state] ?? "warn";
    const alarm = { warn: `${verdict.state} bottleneck · `, bad: "not serving · " }[tone] ?? "";
    document.title = `${alarm}kvrelay · ${status.model}`;
    setText(byId("model"), status.model);
    setText(byId("about"), `split ${status.split} · version ${version}`);
    showHealth(...(status.serving ? ["serving", "good"] : ["not serving", "bad"]));
    byId("verdict").dataset.tone = tone;
    setText(byId("sentence"), verdict.sentence);
    setText(byId("advice"), verdict.advice);
    FIGURES.forEach(([, read], place) => setText(this.figures[place], read(recent, status)));
    this.events.update(events);
  }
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
