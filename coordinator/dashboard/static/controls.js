// What the buttons do: ask, call, and say how it went.

import { send } from "./api.js";
import { byId } from "./dom.js";
import { plural } from "./format.js";

let toastTimer;

export async function scale(role, from, to) {
  const sure =
    to > from ||
    (await confirmed(
      `Shrink the ${role} pool to ${plural(to, "node")}?`,
      "A node drains first, so its requests go on elsewhere.",
      "Shrink",
    ));
  if (sure) await perform("POST", "admin/scale", { [role]: to }, `Scaling the ${role} pool to ${plural(to, "node")}.`);
}

export async function drain(node, isLast) {
  const text = `It takes no new requests, hands over those that it has, and exits.${warning(node, isLast)}`;
  if (await confirmed(`Drain ${node.id}?`, text, "Drain")) {
    toast(`Draining ${node.id}.`);
    await perform("POST", `${pathOf(node)}/drain`, undefined, `${node.id} has left.`);
  }
}

export async function switchRole(node, role, isLast) {
  const text = `It keeps its streams and its cached blocks.${warning(node, isLast)}`;
  if (await confirmed(`Make ${node.id} a ${role} node?`, text, "Switch")) {
    await perform("POST", `${pathOf(node)}/role`, { role }, `${node.id} is now a ${role} node.`);
  }
}

export async function cancel({ request_id: id, handle }) {
  if (await confirmed(`Cancel request ${id}?`, "Its client gets an error in place of the rest.", "Cancel it")) {
    const done = (reply) => (reply.cancelled ? "The request is cancelled." : "The request had ended already.");
    await perform("DELETE", `admin/requests?request_id=${encodeURIComponent(handle)}`, undefined, done);
  }
}

const pathOf = (node) => `admin/nodes/${encodeURIComponent(node.id)}`;

function warning(node, isLast) {
  if (!isLast) return "";
  return node.role === "decode"
    ? " This is the last decode node, so prompt nodes, if there are any, will run whole requests."
    : " This is the last prompt node, so decode nodes will compute every prompt.";
}

async function perform(method, path, body, done) {
  try {
    const reply = await (await send(method, path, { body })).json();
    toast(typeof done === "function" ? done(reply) : done);
  } catch (error) {
    toast(`That failed: ${error.message}`, true);
  }
  document.dispatchEvent(new Event("cluster-changed"));
}

function confirmed(title, text, verb) {
  const dialog = byId("confirm");
  byId("confirm-title").textContent = title;
  byId("confirm-text").textContent = text;
  byId("confirm-yes").textContent = verb;
  byId("confirm-yes").onclick = () => dialog.close("yes");
  byId("confirm-no").onclick = () => dialog.close();
  dialog.returnValue = "";
  dialog.showModal();
  return new Promise((resolve) => (dialog.onclose = () => resolve(dialog.returnValue === "yes")));
}

function toast(text, failed = false) {
  const box = byId("toast");
  Object.assign(box, { textContent: text, hidden: false });
  box.classList.toggle("failed", failed);
  clearTimeout(toastTimer);
  toastTimer = setTimeout(() => (box.hidden = true), failed ? 12_000 : 4000);
}
