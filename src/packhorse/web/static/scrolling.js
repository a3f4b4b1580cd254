// Returns Back and Forward to where the reader was. The browser cannot, since a page is short until its parts load.

let wanted = null; // held until the reader takes over, since each part that loads can move the page
let reached = {};

/** For a page that has just been put in place. */
export function resumeScroll() {
  wanted = history.state?.top ?? 0;
  seek();
}

function seek() {
  if (wanted === null) return;
  scrollTo(0, wanted);
  reached = { top: scrollY, height: document.body.offsetHeight };
  if (wanted === 0) wanted = null;
}

/** If it has moved though its height is the same, that was the reader: by the scroll bar, say, or a search. */
function note() {
  if (scrollY !== reached.top && document.body.offsetHeight === reached.height) wanted = null;
  if (wanted === null) history.replaceState({ top: scrollY }, "");
}

history.scrollRestoration = "manual";
new ResizeObserver(seek).observe(document.body);
addEventListener("scrollend", note);
for (const input of ["wheel", "pointerdown", "keydown"])
  addEventListener(input, () => (wanted = null), { passive: true });
