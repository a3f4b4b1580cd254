// Builds elements, and brings those on the page up to date. Text only ever becomes text nodes.

const SVG = new Set(["svg", "g", "path", "line", "text", "rect", "title"]);
const PROPERTIES = new Set(["value", "checked"]);

/** `h("a.quiet", {href}, "text")`. Attributes are optional, and children that are false or null are left out. */
export function h(selector, ...rest) {
  const [tag, ...classes] = selector.split(".");
  const element = SVG.has(tag)
    ? document.createElementNS("http://www.w3.org/2000/svg", tag)
    : document.createElement(tag);
  const attributes = rest[0]?.constructor === Object ? rest.shift() : {};
  element.append(...present(tag === "p" || classes.includes("prose") ? present(rest).map(withCommands) : rest));
  if (classes.length) element.classList.add(...classes);
  for (const [name, value] of Object.entries(attributes)) {
    if (name === "style")
      Object.assign(element.style, value); // the content policy forbids the attribute
    else if (name.startsWith("on") || PROPERTIES.has(name)) element[name] = value;
    else if (value !== false && value != null) element.setAttribute(name, value === true ? "" : value);
  }
  return element;
}

/** The master's sentences name commands in backticks. */
function withCommands(child) {
  return typeof child === "string"
    ? child.split(/`(packhorse [^`]*)`/).map((each, at) => (at % 2 ? h("code", each) : each))
    : child;
}

function present(children) {
  return children.flat(Infinity).filter((each) => each !== false && each != null && each !== "");
}

/** Changes as little as it can, so that focus, selection and scrolling outlast an update. */
export function update(parent, ...children) {
  const wanted = h("div", children);
  patchChildren(parent, [...wanted.childNodes]);
}

function patchChildren(parent, wanted) {
  const old = [...parent.childNodes];
  wanted.forEach((node, at) => (old[at] ? patch(old[at], node) : parent.append(node)));
  old.slice(wanted.length).forEach((node) => node.remove());
}

function patch(old, wanted) {
  if (old.nodeName !== wanted.nodeName) return old.replaceWith(wanted);
  if (old.nodeType === Node.TEXT_NODE) {
    if (old.data !== wanted.data) old.data = wanted.data;
    return;
  }
  for (const name of new Set([...old.getAttributeNames(), ...wanted.getAttributeNames()])) {
    const value = wanted.getAttribute(name);
    if (name === "open" || old.getAttribute(name) === value) continue; // what is unfolded is the reader's choice
    if (name === "style") old.style.cssText = wanted.style.cssText;
    else if (value === null) old.removeAttribute(name);
    else old.setAttribute(name, value);
  }
  old.onclick = wanted.onclick;
  patchChildren(old, [...wanted.childNodes]);
}
