// A user's turn.

import { instantiate } from "./templates.js";

export class Question {
  element = instantiate("question");
  #draft;

  constructor(draft) {
    this.#draft = draft;
    this.element.querySelector(".text").textContent = draft.text;
    const images = draft.images.map((src) => Object.assign(new Image(), { src, alt: "An attached image" }));
    this.element.querySelector(".images").append(...images);
  }

  messages() {
    const { text, images } = this.#draft;
    const parts = images.map((url) => ({ type: "image_url", image_url: { url } }));
    if (text) parts.push({ type: "text", text });
    return [{ role: "user", content: images.length ? parts : text }];
  }
}
