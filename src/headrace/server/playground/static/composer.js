// Where a message is written, and given its images. A draft is { text, images }, with each image a data URI.

import { instantiate } from "./templates.js";

export class Composer {
  #form = document.getElementById("composer");
  #prompt = document.getElementById("prompt");
  #attachments = document.getElementById("attachments");
  #attach = document.getElementById("attach");
  #send = document.getElementById("send");
  #stop = document.getElementById("stop");
  #onProblem;

  constructor({ onSend, onStop, onProblem }) {
    this.#onProblem = onProblem;
    this.#stop.onclick = onStop;
    this.#form.onsubmit = (event) => {
      event.preventDefault();
      const hasDraft = this.#prompt.value.trim() || this.#attachments.childElementCount;
      if (hasDraft && !this.#send.hidden) onSend(this.#take());
    };
    this.#prompt.onkeydown = (event) => {
      if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
      event.preventDefault();
      this.#form.requestSubmit();
    };
    this.#listenForFiles();
  }

  set takesImages(takes) {
    this.#attach.hidden = !takes;
  }

  set busy(busy) {
    const hadFocus = this.#form.contains(document.activeElement);
    this.#send.hidden = busy;
    this.#stop.hidden = !busy;
    if (hadFocus) this.#prompt.focus(); // a button that is hidden would drop it
  }

  /** Puts a draft back, ahead of whatever has been typed since. */
  restore({ text, images }) {
    this.#prompt.value = [text, this.#prompt.value].filter(Boolean).join("\n");
    this.#attachments.prepend(...images.map(thumbnail));
  }

  #take() {
    const images = [...this.#attachments.querySelectorAll("img")].map((image) => image.src);
    const draft = { text: this.#prompt.value, images };
    this.#prompt.value = "";
    this.#attachments.replaceChildren();
    return draft;
  }

  #listenForFiles() {
    const picker = document.getElementById("files");
    this.#attach.onclick = () => picker.click();
    picker.onchange = () => {
      this.#add([...picker.files]);
      picker.value = ""; // or the same file could not be picked twice
    };
    this.#prompt.onpaste = (event) => {
      // Office programs put a picture of copied text beside the text itself.
      const { files, types } = event.clipboardData;
      if (!files.length || (types.includes("text/plain") && types.includes("text/html"))) return;
      event.preventDefault();
      this.#add([...files]);
    };
    document.ondragover = (event) => {
      if (event.dataTransfer.types.includes("Files")) event.preventDefault();
    };
    document.ondrop = (event) => {
      if (!event.dataTransfer.files.length) return;
      event.preventDefault();
      this.#add([...event.dataTransfer.files]);
    };
  }

  async #add(files) {
    if (this.#attach.hidden) return this.#onProblem(new Error("This model does not take images."));
    for (const file of files) {
      try {
        const image = new Image();
        image.src = await dataUri(file);
        await image.decode();
        this.#attachments.append(thumbnail(image.src));
      } catch {
        this.#onProblem(new Error(`${file.name} cannot be read as an image.`));
      }
    }
  }
}

function thumbnail(source) {
  const button = instantiate("attachment");
  button.querySelector("img").src = source;
  button.onclick = () => button.remove();
  return button;
}

function dataUri(file) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = reject;
    reader.readAsDataURL(file);
  });
}
