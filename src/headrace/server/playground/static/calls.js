// A reply's tool calls, and the results that the user types for them.

import { instantiate } from "./templates.js";

export class Calls {
  #form;
  #submit;
  #calls = []; // { id, name, arguments, result }: all but the id are elements
  #complete = false;
  #answered = false;

  /** `onResults` resolves to whether the server took them. */
  constructor(form, onResults) {
    this.#form = form;
    this.#submit = form.querySelector("button");
    form.onsubmit = async (event) => {
      event.preventDefault();
      this.#answered = true;
      this.#answered = await onResults();
    };
  }

  add({ index, id, function: { name, arguments: text } }) {
    if (id) {
      const card = instantiate("call");
      const [nameElement, argumentsElement, result] = card.querySelectorAll(".name, .arguments, textarea");
      nameElement.textContent = name;
      this.#calls[index] = { id, name: nameElement, arguments: argumentsElement, result };
      this.#submit.before(card);
      this.#form.hidden = false;
    }
    this.#calls[index].arguments.append(text);
  }

  /** Until this, a call may be half written: it takes no result, and the model is not shown it again. */
  complete() {
    this.#complete = true;
    this.#submit.hidden = false;
    for (const { result } of this.#calls) result.hidden = false;
  }

  set locked(locked) {
    this.#form.querySelector("fieldset").disabled = locked;
    if (!this.#complete) return;
    for (const { result } of this.#calls) result.hidden = locked && !this.#answered;
  }

  /** As fields of the assistant's message. */
  fields() {
    const functionOf = (call) => ({ name: call.name.textContent, arguments: call.arguments.textContent });
    const calls = this.#calls.map((call) => ({ id: call.id, type: "function", function: functionOf(call) }));
    return this.#complete ? { tool_calls: calls } : {};
  }

  results() {
    const messages = this.#calls.map(({ id, result }) => ({ role: "tool", tool_call_id: id, content: result.value }));
    return this.#answered ? messages : [];
  }
}
