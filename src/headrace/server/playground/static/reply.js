// A model's turn, which grows with each chunk of its stream.

import { Calls } from "./calls.js";
import { appendToLines } from "./lines.js";
import { instantiate } from "./templates.js";
import { Tokens } from "./tokens.js";

const ENDINGS = { length: "Cut off at the token limit", abort: "Aborted by the server" };

export class Reply {
  element = instantiate("reply");
  begun = false;
  #reasoning = this.element.querySelector(".reasoning");
  #thoughts = this.element.querySelector(".reasoning .text");
  #content = this.element.querySelector(".content");
  #tokens = new Tokens(this.element.querySelector(".tokens"));
  #calls;
  #answering = false;
  #finishReason = null;
  #usage = null;
  #times = { asked: performance.now(), first: 0, last: 0 };

  constructor({ onResults, onAgain }) {
    this.#calls = new Calls(this.element.querySelector(".calls"), onResults);
    this.element.querySelector(".again").onclick = onAgain;
  }

  /** Only the last turn of a conversation can be answered or made again. */
  set isLast(isLast) {
    this.#calls.locked = !isLast;
    this.element.querySelector(".again").hidden = !isLast;
  }

  absorb({ choices: [choice], usage }) {
    this.begun = true;
    this.#usage = usage;
    if (!choice) return;
    this.#times.last = performance.now();
    this.#times.first ||= this.#times.last;
    this.#finishReason = choice.finish_reason;

    const { reasoning_content: thought, content, tool_calls: calls } = choice.delta;
    if (thought) {
      this.#reasoning.hidden = false;
      appendToLines(this.#thoughts, thought);
    }
    if ((content || calls) && !this.#answering) {
      this.#answering = true;
      this.#reasoning.open = false;
    }
    if (content) appendToLines(this.#content, content);
    for (const call of calls ?? []) this.#calls.add(call);
    for (const token of choice.logprobs?.content ?? []) this.#tokens.add(token);
  }

  end({ stopped, error }) {
    this.element.removeAttribute("aria-busy");
    this.element.normalize();
    if (this.#finishReason === "tool_calls") this.#calls.complete();
    if (error) this.element.querySelector(".error").textContent = error.message;
    const facts = [stopped ? "Stopped" : ENDINGS[this.#finishReason], ...this.#figures()];
    this.element.querySelector(".summary").textContent = facts.filter(Boolean).join(" · ");
  }

  messages() {
    const message = { role: "assistant", content: this.#content.textContent, ...this.#calls.fields() };
    if (this.#thoughts.textContent) message.reasoning_content = this.#thoughts.textContent;
    return [message, ...this.#calls.results()];
  }

  *#figures() {
    const { asked, first, last } = this.#times;
    const count = this.#tokens.count;
    yield `${count} ${count === 1 ? "token" : "tokens"}`;
    if (count > 1 && last > first) yield `${Math.round((1000 * (count - 1)) / (last - first))} tokens/s`;
    yield `${Math.round(first - asked)} ms to the first`;
    if (this.#usage) {
      yield `${this.#usage.prompt_tokens_details.cached_tokens} of ${this.#usage.prompt_tokens} prompt tokens cached`;
    }
  }
}
