// One pool's card: its size, and each node's load and KV blocks.

import { drain, scale, switchRole } from "./controls.js";
import { KeyedList, byId, fromTemplate, partsOf, setText } from "./dom.js";
import { count, percent, plural } from "./format.js";

const OTHER = { prompt: "decode", decode: "prompt" };
const FEWEST = { prompt: 0, decode: 1 };
const GONE = ["dead", "failed"];
const EMPTY = {
  prompt: "No prompt nodes. Decode nodes compute their own prompts.",
  decode: "No decode nodes.",
};
const FIXED_SIZE = "This coordinator does not start nodes. Add one with `kvrelay node`, or drain one.";

export class Pool {
  constructor(role) {
    this.role = role;
    this.card = byId(`${role}-pool`);
    this.card.append(fromTemplate("pool-template"));
    this.card.querySelector("h2").textContent = role === "prompt" ? "Prompt pool" : "Decode pool";
    const parts = (this.parts = partsOf(this.card));
    parts.empty.textContent = EMPTY[role];
    parts.fewer.ariaLabel = `Remove a ${role} node`;
    parts.more.ariaLabel = `Add a ${role} node`;
    parts.fewer.onclick = () => scale(role, this.wanted, this.wanted - 1);
    parts.more.onclick = () => scale(role, this.wanted, this.wanted + 1);
    this.list = new KeyedList(parts.nodes, (node) => node.id, () => this.#makeRow());
  }

  update(status, activity) {
    const { parts, role } = this;
    // A node that has drained is among the events, and needs no attention.
    const nodes = status.nodes.filter((node) => node.role === role && node.reason !== "drained");
    // In a pool that scrolls, trouble must not be out of sight.
    nodes.sort((one, other) => needsAttention(other) - needsAttention(one));
    const live = nodes.filter((node) => !GONE.includes(node.state));
    const countOf = (state) => nodes.filter((node) => node.state === state).length;
    const isShort = status.verdict.state === role;
    this.ready = countOf("ready");
    this.wanted = status.scalable ? status[`wanted_${role}_nodes`] : live.length;
    this.tokens = new Map(activity.tokens_by_node);
    this.card.classList.toggle("short", isShort);
    parts.flag.hidden = !isShort;
    parts.empty.hidden = nodes.length > 0;
    // A request with no node chosen waits for one that can decode.
    const queued = role === "decode" ? status.queued_requests : 0;
    const waiting = nodes.reduce((sum, node) => sum + node.waiting, queued);
    const where = queued ? ` (${queued} in the coordinator)` : "";
    const others = ["starting", "draining", ...GONE].filter(countOf).map((state) => `${countOf(state)} ${state}`);
    setText(parts.summary, `${[`${this.ready} ready`, ...others].join(", ")} · ${waiting} waiting${where}`);
    setText(parts.wanted, plural(this.wanted, "node"));
    parts.more.disabled = !status.scalable;
    parts.fewer.disabled = !status.scalable || this.wanted <= FEWEST[role];
    parts.stepper.title = status.scalable ? "" : FIXED_SIZE;
    this.list.update(nodes);
  }

  /** Where a node's row is on the screen, unless it has scrolled out of sight. */
  heightOf(id) {
    const row = this.list.rows.get(id)?.root.getBoundingClientRect();
    const list = this.parts.nodes.getBoundingClientRect();
    const middle = row && (row.top + row.bottom) / 2;
    return middle >= list.top && middle <= list.bottom ? middle : undefined;
  }

  #makeRow() {
    const root = fromTemplate("node-template").firstElementChild;
    const parts = partsOf(root);
    let shown;
    parts.role.textContent = `Switch to ${OTHER[this.role]}`;
    parts.role.onclick = () => switchRole(shown, OTHER[this.role], this.ready === 1);
    parts.drain.onclick = () => drain(shown, this.ready === 1);
    const update = (node) => {
      shown = node;
      root.dataset.state = node.state;
      showNode(parts, node, this.tokens.get(node.id) ?? { prefill: 0, generated: 0 });
      parts.role.disabled = this.role === "decode" && this.ready === 1;
      parts.role.title = parts.role.disabled ? "The last decode node keeps its role." : "";
    };
    return { root, update };
  }
}

const needsAttention = (node) =>
  GONE.includes(node.state) || Object.values(node.links).some((transport) => transport.startsWith("failed"));

/** The tokens that a node has found in each tier. A node with only its pool needs no such line. */
function hitsOf(node) {
  const tiers = Object.entries({ host: node.host_cache, disk: node.disk_cache }).filter(([, use]) => use);
  if (!tiers.length && !node.fetched_tokens) return "";
  const inPool = tiers.reduce((left, [, use]) => left - use.hit_tokens, node.cached_tokens);
  return [
    `Cache hits: ${count(inPool)} pool`,
    ...tiers.map(([name, use]) => `${count(use.hit_tokens)} ${name} (${percent(use.used_bytes / use.total_bytes)} full)`),
    `${count(node.fetched_tokens)} fetched from peers`,
  ].join(" · ");
}

function showNode(parts, node, tokensPerSecond) {
  const { blocks } = node;
  const device = node.ranks?.length ? `${node.ranks.length} ranks from ${node.device}` : node.device;
  const where = [node.state !== "ready" && node.state, device, node.host].filter(Boolean).join(" · ");
  setText(parts.name, node.id);
  setText(parts.where, where);
  parts.where.title = `${where} · pid ${node.pid} · kvrelay ${node.version}`;
  parts.role.hidden = parts.drain.hidden = node.state !== "ready";
  parts.blocks.hidden = parts.load.hidden = !blocks.total;
  for (const state of ["in_use", "pinned", "cached"]) {
    parts[state].style.width = `${(100 * blocks[state]) / (blocks.total || 1)}%`;
  }
  parts.blocks.title = `${blocks.in_use} in use, ${blocks.pinned} pinned, ${blocks.cached} cached, ${blocks.free} free`;
  setText(parts.running, node.running);
  setText(parts.waiting, node.waiting);
  setText(parts.prefill, count(tokensPerSecond.prefill));
  setText(parts.generated, count(tokensPerSecond.generated));
  setText(parts.taken, count(blocks.in_use));
  setText(parts.total, count(blocks.total));
  setText(parts.hits, hitsOf(node));
  parts.hits.hidden = !parts.hits.textContent;
  parts.queue.classList.toggle("queued", node.waiting > 0);
  const troubles = [
    node.reason,
    node.stalled_seconds >= 2 && `its step has been stalled for ${count(node.stalled_seconds)} s`,
    ...Object.entries(node.links)
      .filter(([, transport]) => transport.startsWith("failed"))
      .slice(0, 2)
      .map(([source, transport]) => `its link to ${source} ${transport}`),
  ].filter(Boolean);
  setText(parts.trouble, troubles.join("; "));
  parts.trouble.hidden = !troubles.length;
}
