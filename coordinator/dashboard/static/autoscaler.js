// The autoscaler's state, its bounds and its latest decisions.

import { KeyedList, byId, element, setText } from "./dom.js";
import { clock } from "./format.js";

const TONES = { acting: "good", paused: "warn", "dry-run": "warn" };

export class Autoscaler {
  decisions = new KeyedList(byId("decisions"), (each) => `${each.time} ${each.text}`, makeDecision);

  update({ autoscaler }) {
    byId("autoscaler").hidden = !autoscaler;
    if (!autoscaler) return;
    setText(byId("autoscaler-state"), autoscaler.state);
    byId("autoscaler-state").className = `pill ${TONES[autoscaler.state] ?? ""}`;
    setText(byId("autoscaler-summary"), autoscaler.summary);
    const bounds = ["prompt", "decode"].map((pool) => `${pool} ${range(autoscaler[pool])}`);
    setText(byId("autoscaler-bounds"), bounds.join(" · "));
    this.decisions.update(autoscaler.decisions);
  }
}

const range = ({ min_nodes: least, max_nodes: most }) => (most === null ? `${least} or more` : `${least} to ${most}`);

function makeDecision(decision) {
  const root = element("li");
  root.title = `Decided by ${decision.coordinator}`;
  const tone = decision.action === "hold" ? "error" : "";
  root.append(element("time", "", clock(decision.time)), element("bdi", tone, decision.text));
  return { root, update() {} };
}
