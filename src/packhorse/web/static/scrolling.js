// Returns Back and Forward to where the reader was. The browser cannot, since a page is short until its parts load.

let wanted = null; // until the page is long enough, or the reader takes over

/** For a page that has just been put in place. */
export function resumeScroll() {
  wanted = history.state?.top ?? 0;
  seek();
}

function seek() {
  if (wanted === null) return;
  scrollTo(0, wanted);
  if (scrollY > wanted - 1) wanted = null;
}

history.scrollRestoration = "manual";
new ResizeObserver(seek).observe(document.body);
addEventListener("scrollend", () => wanted === null && history.replaceState({ top: scrollY }, ""));
for (const input of ["wheel", "pointerdown", "keydown"])
  addEventListener(input, () => (wanted = null), { passive: true });
