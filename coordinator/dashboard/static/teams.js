// Each team's share of the tokens beside its weight, its limits, and what it has used.

import { KeyedList, byId, fromTemplate, partsOf, setText } from "./dom.js";
import { count, percent } from "./format.js";

const WINDOW_SECONDS = 10;
const LIMITS = { max_concurrent_requests: "at once", requests_per_minute: "requests/min", tokens_per_minute: "tokens/min" };

export class Teams {
  list = new KeyedList(byId("team-rows"), (team) => team.name, makeRow);
  samples = [];

  update({ teams }, { time }) {
    byId("teams").hidden = !teams.length;
    // Cached tokens cost nothing, so they do not count towards a share.
    const computed = new Map(teams.map((each) => [each.name, each.prompt_tokens - each.cached_tokens + each.generated_tokens]));
    this.samples.push({ time, computed });
    while (this.samples.length > 2 && time - this.samples[1].time >= WINDOW_SECONDS) this.samples.shift();
    const [first] = this.samples;
    // The totals start again when the coordinator does.
    const gainOf = ({ name }) => Math.max(0, computed.get(name) - (first.computed.get(name) ?? computed.get(name)));
    const allGains = teams.reduce((sum, team) => sum + gainOf(team), 0);
    this.list.update(
      teams.map((team) => ({
        ...team,
        rate: time > first.time ? gainOf(team) / (time - first.time) : null,
        share: allGains ? gainOf(team) / allGains : null,
      })),
    );
  }
}

function makeRow() {
  const root = fromTemplate("team-template").firstElementChild;
  const parts = partsOf(root);
  const update = (team) => {
    setText(parts.name, team.name);
    setText(parts.weight, team.weight || "removed");
    setText(parts.share, percent(team.share));
    for (const name of ["rate", "live_requests", "requests", "refused_requests", "prompt_tokens", "cached_tokens", "generated_tokens"]) {
      setText(parts[name], count(team[name]));
    }
    const limits = Object.entries(LIMITS).filter(([name]) => team[name] != null);
    setText(parts.limits, limits.map(([name, unit]) => `${count(team[name])} ${unit}`).join(" · ") || "none");
  };
  return { root, update };
}
