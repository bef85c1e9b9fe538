// Keeps in touch with the server: learns its model, polls its load, and asks for a key when it wants one.

import { Unauthorized } from "./api.js";

const POLL_MILLISECONDS = 1000;

export async function watchServer(api, { onModel, onLoads }) {
  const outage = document.getElementById("outage");
  let knowsModel = false; // after an outage it may be another
  let gaveKey = false;
  for (;;) {
    try {
      if (!knowsModel) onModel(await api.get("model_info"));
      knowsModel = true;
      if (!document.hidden) onLoads((await api.get("v1/loads")).loads);
      outage.textContent = "";
    } catch (error) {
      knowsModel = false;
      if (error instanceof Unauthorized) {
        outage.textContent = gaveKey ? "The server did not accept that key." : "";
        api.key = await askForKey();
        gaveKey = true;
        continue;
      }
      if (outage.textContent !== error.message) outage.textContent = error.message; // or it is read aloud again
    }
    await new Promise((resolve) => setTimeout(resolve, POLL_MILLISECONDS));
  }
}

async function askForKey() {
  const form = document.getElementById("unlock");
  const field = document.getElementById("key");
  form.hidden = false;
  field.focus();
  await new Promise((resolve) => {
    form.onsubmit = (event) => {
      event.preventDefault();
      resolve();
    };
  });
  const key = field.value.trim();
  form.reset();
  form.hidden = true;
  document.getElementById("prompt").focus();
  return key;
}
