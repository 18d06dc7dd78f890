// The page is an ordinary client of the API. Text from the model or from the user only ever goes
// into text nodes. URLs are relative, so that the application may be mounted under a prefix.

const byId = (id) => document.getElementById(id);
const log = byId("log");

let mode; // Chat or Continuation
let running; // The AbortController of the request in flight

function element(parent, tag, className = "", text = "") {
  return parent.appendChild(
    Object.assign(document.createElement(tag), { className, textContent: text }),
  );
}

// A mode shows the user's text and returns its turn: the body to send, `add` for each chunk's
// choice, and `undo` for a request that got no answer.
class Chat {
  path = "v1/chat/completions";
  action = "Send";
  placeholder = "Write a message";
  hint = "Write a message below to chat with the model.";
  messages = [];

  begin(text) {
    if (!text.trim()) return null;
    const question = element(log, "article", "user", text);
    const article = element(log, "article", "assistant");
    const shown = element(article, "span");
    const answer = { role: "assistant", content: "" };
    const messages = [...this.messages, { role: "user", content: text }];
    this.messages = [...messages, answer];
    let thoughts;
    return {
      body: { messages },
      add: ({ delta }) => {
        if (delta.reasoning) {
          if (!thoughts) {
            thoughts = Object.assign(element(article, "details"), { open: true });
            element(thoughts, "summary", "", "Reasoning");
            article.prepend(thoughts);
          }
          thoughts.append(delta.reasoning);
        }
        answer.content += delta.content ?? "";
        shown.append(delta.content ?? "");
      },
      undo: () => {
        this.messages = messages.slice(0, -1);
        question.remove();
        article.remove();
      },
    };
  }
}

class Continuation {
  path = "v1/completions";
  action = "Continue";
  placeholder = "Once upon a time";
  hint = "This model has no chat template, so it continues a text. Write a beginning below.";

  begin(text) {
    const article = log.firstChild ?? element(log, "article");
    const before = article.textContent;
    // A token carries the space before its word, so a space at the end would mislead the model.
    let added = text.replace(/ +$/, "") || (before ? "" : this.placeholder);
    if (/\S$/.test(before) && /^[\p{L}\p{N}]/u.test(added)) added = ` ${added}`;
    const given = element(article, "span", "given", added);
    const shown = element(article, "span");
    return {
      body: { prompt: before + added, max_tokens: Number.MAX_SAFE_INTEGER },
      add: (choice) => shown.append(choice.text),
      undo: () => (before ? given : article).remove(),
    };
  }
}

async function call(path, options = {}) {
  const headers = { "Content-Type": "application/json" };
  if (byId("key").value) headers.Authorization = `Bearer ${byId("key").value.trim()}`;
  const response = await fetch(path, { ...options, headers });
  byId("login").hidden = response.status !== 401;
  if (response.ok) return response;
  if (response.status === 401) {
    byId("key").focus();
    throw new Error(byId("key").value ? "That API key is wrong." : "This server needs an API key.");
  }
  const body = await response.json().catch(() => null);
  throw new Error(body?.error?.message ?? `The server answered with status ${response.status}.`);
}

async function* chunks(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let held = ""; ; ) {
    const { value, done } = await reader.read();
    if (done) throw new Error("The connection closed before the answer ended.");
    const events = (held + value).split("\n\n");
    held = events.pop();
    for (const event of events) {
      if (event === "data: [DONE]") return;
      const chunk = JSON.parse(event.slice("data: ".length));
      if (chunk.error) throw new Error(chunk.error.message);
      yield chunk;
    }
  }
}

// The rate is that of decoding, so it counts from the first chunk.
class Meter {
  started = performance.now();

  describe(tokens) {
    const now = performance.now();
    this.first ??= { time: now, tokens };
    const rate = (1000 * (tokens - this.first.tokens)) / (now - this.first.time);
    const parts = [`${tokens} tokens`, `first after ${Math.round(this.first.time - this.started)} ms`];
    if (rate > 0 && isFinite(rate)) parts.push(`${rate.toFixed(rate < 100 ? 1 : 0)} tokens/s`);
    return parts.join(" · ");
  }
}

function showError(error) {
  byId("error").hidden = !error;
  byId("error").textContent = error?.message ?? "";
}

function setRunning(controller) {
  running = controller;
  byId("send").hidden = Boolean(running);
  byId("stop").hidden = !running;
}

function settings() {
  const given = { temperature: byId("temperature"), max_tokens: byId("max-tokens") };
  const filled = Object.entries(given).filter(([, input]) => input.value !== "");
  return Object.fromEntries(filled.map(([name, input]) => [name, input.valueAsNumber]));
}

async function ask() {
  const text = byId("prompt").value;
  const turn = running ? null : mode.begin(text);
  if (!turn) return;
  byId("prompt").value = byId("speed").value = "";
  log.scrollTop = log.scrollHeight;
  showError(null);
  setRunning(new AbortController());
  const stream_options = { include_usage: true, continuous_usage_stats: true };
  const body = JSON.stringify({ ...turn.body, ...settings(), stream: true, stream_options });
  const meter = new Meter();
  try {
    const response = await call(mode.path, { method: "POST", body, signal: running.signal });
    for await (const { choices, usage } of chunks(response)) {
      const isAtEnd = log.scrollHeight - log.scrollTop - log.clientHeight < 40;
      choices.forEach(turn.add);
      if (isAtEnd) log.scrollTop = log.scrollHeight;
      byId("speed").value = meter.describe(usage.completion_tokens);
    }
  } catch (error) {
    if (!running.signal.aborted) showError(error);
    if (!meter.first) {
      turn.undo();
      byId("prompt").value ||= text;
    }
  }
  setRunning(null);
}

async function connect() {
  showError(null);
  try {
    const [card] = (await (await call("v1/models")).json()).data;
    mode ??= card.has_chat_template ? new Chat() : new Continuation();
    byId("model").textContent = card.id;
    byId("send").textContent = mode.action;
    byId("prompt").placeholder = mode.placeholder;
    byId("prompt").ariaLabel = log.dataset.hint = mode.hint;
    byId("ask").hidden = byId("clear").hidden = false;
    byId("prompt").focus();
  } catch (error) {
    showError(error);
  }
}

for (const [id, action] of [["ask", ask], ["login", connect]]) {
  byId(id).addEventListener("submit", (event) => {
    event.preventDefault();
    action();
  });
}
byId("prompt").addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  byId("ask").requestSubmit();
});
byId("stop").addEventListener("click", () => running?.abort());
byId("clear").addEventListener("click", () => {
  running?.abort();
  mode = new mode.constructor();
  log.replaceChildren();
  byId("speed").value = "";
  showError(null);
  byId("prompt").focus();
});
connect();
