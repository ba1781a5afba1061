// The box that streams an answer to a prompt, through the same routes as any client.

import { Refusal, keys, send } from "./api.js";
import { byId } from "./dom.js";
import { duration, plural } from "./format.js";

let running;

export function setUpTrial() {
  byId("trial").onsubmit = (event) => {
    event.preventDefault();
    if (!byId("send").matches(":disabled")) run();
  };
  byId("stop").onclick = () => running?.abort();
  byId("prompt").onkeydown = (event) => {
    if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) byId("trial").requestSubmit();
  };
}

async function run() {
  const [answer, button, keyBox] = ["answer", "send", "api-key"].map(byId);
  if (keyBox.value) keys.set("api", keyBox.value);
  running = new AbortController();
  [button.disabled, byId("stop").hidden] = [true, false];
  Object.assign(answer, { textContent: "", hidden: true });
  note("Waiting for the first token.");
  try {
    const began = performance.now();
    const response = await ask(byId("prompt").value, byId("max-tokens").valueAsNumber, running.signal);
    Object.assign(keyBox, { value: "", hidden: true });
    let firstMs, usage, route;
    for await (const event of eventsOf(response)) {
      if (event.error) throw new Refusal(500, event.error);
      usage = event.usage ?? usage;
      route = event.route ?? route;
      const [choice] = event.choices;
      const text = choice?.text ?? (choice?.delta?.reasoning_content ?? "") + (choice?.delta?.content ?? "");
      if (!text && !choice?.finish_reason) continue;
      firstMs ??= performance.now() - began;
      answer.append(text);
      Object.assign(answer, { hidden: false });
      answer.scrollTop = answer.scrollHeight;
      note("Generating.");
    }
    if (!usage) throw new Error("the answer was cut off.");
    const nodes = [route?.prompt_node, route?.decode_node].filter(Boolean).join(" → ");
    const parts = [plural(usage.completion_tokens, "token"), `first in ${duration(firstMs / 1000)}`, nodes];
    note(parts.filter(Boolean).join(" · "));
  } catch (error) {
    if ([401, 403].includes(error.status)) {
      keyBox.hidden = false;
      keyBox.focus();
      note(keys.get("api") ? "That API key is wrong." : "Prompts need the cluster's API key.", true);
    } else if (error.name === "AbortError") note("Stopped.");
    else note(`That failed: ${error.message}`, true);
  } finally {
    running = undefined;
    [button.disabled, byId("stop").hidden] = [false, true];
  }
}

async function ask(prompt, maxTokens, signal) {
  const key = keys.get("api");
  // Greedy, so that a strange answer is the cluster's doing and not chance.
  const shared = { max_tokens: maxTokens, temperature: 0, stream: true, stream_options: { include_usage: true } };
  const post = (path, body) => send("POST", path, { key, signal, body: { ...shared, ...body } });
  try {
    return await post("v1/chat/completions", { messages: [{ role: "user", content: prompt }] });
  } catch (error) {
    if (error.status !== 400 || !error.message.includes("chat template")) throw error;
    return post("v1/completions", { prompt });
  }
}

async function* eventsOf(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unread = "";
  for (let part = await reader.read(); !part.done; part = await reader.read()) {
    const events = (unread + part.value).split("\n\n");
    unread = events.pop();
    for (const event of events) {
      if (event.startsWith("data: {")) yield JSON.parse(event.slice("data: ".length));
    }
  }
}

function note(text, failed = false) {
  byId("trial-note").textContent = text;
  byId("trial-note").classList.toggle("error", failed);
}
