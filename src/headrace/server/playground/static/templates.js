// All markup comes from the page's templates. What a model or a user wrote is only ever added to it as text.

export function instantiate(name) {
  return document.getElementById(`${name}-template`).content.firstElementChild.cloneNode(true);
}
