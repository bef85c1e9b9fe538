// The turns so far, and the request in flight. A request that gets no reply at all leaves the turns as they were.

import { Question } from "./question.js";
import { Reply } from "./reply.js";

const NEAR_END = 48; // pixels: a reader who has scrolled up further is left there

export class Conversation {
  #list = document.getElementById("turns");
  #scroller = document.getElementById("scroller");
  #turns = [];
  #request = null; // an AbortController
  #stream;
  #onBusy;
  #onProblem;

  /** `stream(messages, signal)` yields lists of chunks. */
  constructor({ stream, onBusy, onProblem }) {
    this.#stream = stream;
    this.#onBusy = onBusy;
    this.#onProblem = onProblem;
  }

  /** Resolves to false if the draft was not taken. */
  ask(draft) {
    return this.#answer([...this.#turns, new Question(draft)]);
  }

  stop() {
    this.#request?.abort();
  }

  clear() {
    this.stop();
    this.#show([]);
  }

  async #answer(turns) {
    const before = this.#turns;
    const reply = new Reply({
      onResults: () => this.#answer(this.#turns),
      onAgain: () => this.#answer(this.#turns.slice(0, -1)),
    });
    const { signal } = (this.#request = new AbortController());
    this.#onBusy(true);
    this.#show([...turns, reply]);
    this.#scroller.scrollTop = this.#scroller.scrollHeight;

    let error = null;
    try {
      for await (const chunks of this.#stream(turns.flatMap((turn) => turn.messages()), signal)) {
        this.#keepingUp(() => chunks.forEach((chunk) => reply.absorb(chunk)));
      }
    } catch (caught) {
      if (!signal.aborted) error = caught;
    }

    if (reply.begun) this.#keepingUp(() => reply.end({ stopped: signal.aborted, error }));
    else if (this.#turns.includes(reply)) this.#show(before);
    this.#request = null;
    this.#onBusy(false);
    if (error && !reply.begun) this.#onProblem(error);
    return reply.begun;
  }

  #show(turns) {
    for (const turn of this.#turns) if (!turns.includes(turn)) turn.element.remove();
    for (const turn of turns) {
      if (!turn.element.isConnected) this.#list.append(turn.element);
      if (turn instanceof Reply) turn.isLast = turn === turns.at(-1);
    }
    this.#turns = turns;
  }

  #keepingUp(change) {
    const scroller = this.#scroller;
    const wasAtEnd = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < NEAR_END;
    change();
    if (wasAtEnd) scroller.scrollTop = scroller.scrollHeight;
  }
}
