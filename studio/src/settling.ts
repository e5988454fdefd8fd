// The second half of a slow double click must not land on a button that has only just come there.

const SETTLE = 800; // milliseconds
const ACTING = "form button:not([type=button]), .question .buttons button, button.acts";

const places = new WeakMap<Element, string>();
const timers = new WeakMap<Element, number>();

/** Notes where each button that acts is. Returns those that are new, moved or worded anew. */
function survey(): Element[] {
  return [...document.querySelectorAll(ACTING)].filter((button) => {
    const { x, y } = button.getBoundingClientRect();
    const [before, now] = [places.get(button), [Math.round(x), Math.round(y), button.textContent]];
    places.set(button, now.join());
    return before !== now.join();
  });
}

function rest(button: Element) {
  button.ariaDisabled = "true";
  clearTimeout(timers.get(button));
  timers.set(
    button,
    setTimeout(() => (button.ariaDisabled = null), SETTLE),
  );
}

export function guardClicks() {
  const changes = { subtree: true, childList: true, characterData: true };
  new MutationObserver(() => survey().forEach(rest)).observe(document.body, {
    ...changes,
    attributeFilter: ["hidden", "open"],
  });
  // What the user moves, they have seen move.
  for (const name of ["scroll", "resize", "input"]) addEventListener(name, survey, true);
  const ignore = (event: MouseEvent) => {
    // A key press also makes a click, with no count, and aims at what has the focus.
    if (!event.detail || !(event.target as Element).closest("button[aria-disabled]")) return;
    event.preventDefault();
    event.stopPropagation();
  };
  addEventListener("click", ignore, true);
}
