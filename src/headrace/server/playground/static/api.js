// The server's routes. The key lives only here, and leaves only as a header.

export class Unauthorized extends Error {}

export class Api {
  #headers = {};

  set key(key) {
    // fetch takes a header's bytes as one character each, and the server compares UTF-8.
    this.#headers = { Authorization: `Bearer ${String.fromCharCode(...new TextEncoder().encode(key))}` };
  }

  async get(path) {
    return (await this.#call(path, {})).json();
  }

  /** Yields the chunks of a streamed chat completion, in lists of those that arrived together. */
  async *chat(body, signal) {
    const options = { method: "POST", headers: { "Content-Type": "application/json" }, body: JSON.stringify(body) };
    const response = await this.#call("v1/chat/completions", { ...options, signal });
    for await (const events of eventsOf(response)) {
      const chunks = events.filter((data) => data !== "[DONE]").map((data) => JSON.parse(data));
      yield chunks.filter((chunk) => !chunk.error);
      const failure = chunks.find((chunk) => chunk.error);
      if (failure) throw new Error(failure.error.message);
      if (events.includes("[DONE]")) return;
    }
    throw new Error("The connection was lost before the reply was complete.");
  }

  async #call(path, options) {
    const response = await fetch(path, { ...options, headers: { ...options.headers, ...this.#headers } }).catch(() => {
      throw new Error("The server cannot be reached.");
    });
    if (response.ok) return response;
    if (response.status === 401) throw new Unauthorized("The API key is missing or wrong.");
    const refusal = await response.json().catch(() => null); // a proxy's may be HTML
    throw new Error(refusal?.error?.message ?? `The server answered with status ${response.status}.`);
  }
}

/** Yields lists of the data of server-sent events, until the stream ends or breaks. */
async function* eventsOf(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  for (;;) {
    const { value, done } = await reader.read().catch(() => ({ done: true }));
    if (done) return;
    const events = (unfinished + value).split("\n\n");
    unfinished = events.pop();
    yield events.filter((event) => event.startsWith("data: ")).map((event) => event.slice("data: ".length));
  }
}
