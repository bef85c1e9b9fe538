// A reply as the model wrote it, tags and all: tokens coloured by probability, each with its alternatives.

import { appendToLines } from "./lines.js";
import { instantiate } from "./templates.js";

const GAP = 8; // pixels between the tooltip and its token, or the window's edge
const tooltip = document.getElementById("alternatives");

export class Tokens {
  #element;
  #decoder = new TextDecoder("utf-8", { ignoreBOM: true }); // a character may span tokens, and shows in the last
  #entries = new Map(); // from a token's element to its entry in `logprobs.content`

  constructor(element) {
    this.#element = element;
    element.onpointerover = ({ target }) => this.#explain(target);
    element.onpointerleave = () => this.#explain(document.activeElement);
    element.onkeydown = (event) => this.#move(event);
    element.addEventListener("focusin", ({ target }) => this.#enter(target));
    element.addEventListener("focusout", hideAlternatives);
  }

  get count() {
    return this.#entries.size;
  }

  add(entry) {
    const token = document.createElement("span");
    token.textContent = this.#decoder.decode(Uint8Array.from(entry.bytes), { stream: true });
    token.classList.toggle("blank", /^\n*$/.test(token.textContent)); // it would have no width
    token.style.setProperty("--probability", Math.exp(entry.logprob).toFixed(4));
    token.tabIndex = this.count ? -1 : 0;
    this.#entries.set(token, entry);
    appendToLines(this.#element, token);
  }

  /** A reply is one stop for the Tab key, at the token that was last visited. */
  #enter(token) {
    this.#element.querySelector("[tabindex='0']").tabIndex = -1;
    token.tabIndex = 0;
    this.#explain(token);
  }

  #move(event) {
    const tokens = [...this.#entries.keys()];
    const index = tokens.indexOf(event.target);
    const next = tokens[{ ArrowLeft: index - 1, ArrowRight: index + 1, Home: 0, End: tokens.length - 1 }[event.key]];
    if (!next) return;
    event.preventDefault();
    next.focus();
  }

  #explain(token) {
    hideAlternatives();
    const entry = this.#entries.get(token);
    if (!entry) return;
    const isChosen = (other) => other.logprob === entry.logprob && String(other.bytes) === String(entry.bytes);
    const listed = entry.top_logprobs.some(isChosen) ? entry.top_logprobs : [...entry.top_logprobs, entry];
    const possible = listed.filter((other) => isChosen(other) || Math.exp(other.logprob) > 0); // a grammar bars some
    tooltip.replaceChildren(...possible.map((other) => row(other, isChosen(other))));
    tooltip.hidden = false;
    token.setAttribute("aria-describedby", tooltip.id);
    placeBeside(token);
  }
}

export function hideAlternatives() {
  tooltip.hidden = true;
  document.querySelector(`[aria-describedby=${tooltip.id}]`)?.removeAttribute("aria-describedby");
}

/** For when the tokens have moved. */
export function followToken() {
  const token = document.querySelector(`[aria-describedby=${tooltip.id}]`);
  if (token) placeBeside(token);
  else hideAlternatives();
}

function placeBeside(token) {
  const { left, top, bottom } = token.getBoundingClientRect();
  const { offsetWidth: width, offsetHeight: height } = tooltip;
  const fitsBelow = bottom + height + 2 * GAP <= innerHeight;
  tooltip.style.left = `${Math.max(GAP, Math.min(left, innerWidth - width - GAP))}px`;
  tooltip.style.top = `${fitsBelow ? bottom + GAP : top - height - GAP}px`;
}

function row({ bytes, logprob }, chosen) {
  const element = instantiate("alternative");
  const probability = Math.exp(logprob);
  element.classList.toggle("chosen", chosen);
  element.style.setProperty("--probability", probability.toFixed(4));
  element.querySelector(".code").textContent = formatBytes(bytes);
  element.querySelector(".share").textContent = probability < 0.001 ? "<0.1%" : `${(100 * probability).toFixed(1)}%`;
  return element;
}

/** With spaces and control characters made visible, and a part of a character in hexadecimal. */
function formatBytes(bytes) {
  try {
    const text = new TextDecoder("utf-8", { fatal: true, ignoreBOM: true }).decode(Uint8Array.from(bytes));
    return text.replace(/[\0-\x1f]/g, (control) => JSON.stringify(control).slice(1, -1)).replaceAll(" ", "·");
  } catch {
    return bytes.map((byte) => `\\x${byte.toString(16).padStart(2, "0")}`).join("");
  }
}
