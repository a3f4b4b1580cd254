// Returns Back and Forward to where the reader was. The browser cannot, since a page is short until its parts load.

let wanted = null; // held until the reader takes over, since each part that loads can move the page
let reached = 0;

/** For a page that has just been put in place. */
export function resumeScroll() {
  wanted = history.state?.top ?? 0;
  seek();
}

function seek() {
  if (wanted === null) return;
  scrollTo(0, wanted);
  reached = scrollY;
  if (wanted === 0) wanted = null;
}

function note() {
  if (scrollY !== reached) wanted = null; // by the scroll bar, a search or a screen reader
  if (wanted === null) history.replaceState({ top: scrollY }, "");
}

history.scrollRestoration = "manual";
new ResizeObserver(seek).observe(document.body);
addEventListener("scrollend", note);
for (const input of ["wheel", "pointerdown", "keydown"])
  addEventListener(input, () => (wanted = null), { passive: true });
