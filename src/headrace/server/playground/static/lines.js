// A browser lays a whole block out again when it grows. So streamed text gets a block for each line.

/** `piece` is a string or an element. */
export function appendToLines(container, piece) {
  const last = container.lastChild;
  if (last && !last.lastChild.textContent.endsWith("\n")) return last.append(piece);
  container.appendChild(document.createElement("div")).append(piece);
}
