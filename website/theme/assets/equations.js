// Pointing at an equation lights the lines that compute it, and pointing at a line lights its equation.
// Whatever is lit but off the screen is copied into a panel beside the pointer.

const LINES = ".gb-line[data-eq], .gb-cell-line";
const POINTABLE = `.gb-equation[data-eq], ${LINES}, .gb-mention`;
const HEADER = 48, GAP = 6; // pixels

const names = (element) => element.dataset.eq?.split(" ") ?? [];

function onScreen(element) {
  const { top, bottom, height } = element.getBoundingClientRect();
  return height > 0 && top > HEADER && bottom < innerHeight;
}

function copy(element) {
  const clone = element.cloneNode(true);
  clone.removeAttribute("id");
  return clone;
}

const div = (className, textContent = "") => Object.assign(document.createElement("div"), { className, textContent });
const holder = (line) => line.closest(".gb-pane, .gb-cell");

function dedented(lines) {
  const indent = Math.min(...lines.map((line) => line.textContent.search(/\S/)));
  return lines.map(copy).map((line) => {
    Object.assign(line, { className: "gb-line gb-lit", innerHTML: line.innerHTML.slice(indent) });
    line.style.setProperty("--i", `${line.textContent.search(/\S/)}ch`);
    return line;
  });
}

// The panes that hold these lines, with nothing else in them. The lines of cells follow, in one more pane.
function excerpt(lines) {
  const panes = div("gb-panes"), ofCells = [];
  for (const place of new Set(lines.map(holder))) {
    const own = dedented(lines.filter((line) => place.contains(line)));
    const code = place.matches(".gb-cell") ? div("gb-code highlight") : place.querySelector(".gb-code").cloneNode();
    code.append(...own);
    if (place.matches(".gb-cell")) ofCells.push(code);
    else panes.appendChild(place.cloneNode()).append(copy(place.querySelector(".gb-title")), code);
  }
  if (ofCells.length) panes.appendChild(div("gb-pane")).append(div("gb-title", "The lesson's own code"), ...ofCells);
  return panes;
}

export function tieEquations(article) {
  const lines = [...article.querySelectorAll(LINES)];
  const equations = [...article.querySelectorAll(".gb-equation[data-eq]")];
  const peek = Object.assign(document.createElement("aside"), { className: "gb-peek", hidden: true, inert: true });
  article.append(peek);
  let current = null, byTouch = false;

  function show(contents, pointed, width) {
    peek.replaceChildren(...contents);
    peek.hidden = contents.length === 0;
    if (peek.hidden) return;
    const { top, bottom } = pointed.getBoundingClientRect();
    const roomBelow = innerHeight - bottom - 2 * GAP, roomAbove = top - HEADER - 2 * GAP;
    Object.assign(peek.style, {
      top: 0, left: `${article.offsetLeft}px`, width: `min(${article.offsetWidth}px, ${width})`,
      maxHeight: `${Math.max(roomBelow, roomAbove)}px`,
    });
    const { top: origin, height } = peek.getBoundingClientRect();
    // A panel that fits lets a mouse through. One that must scroll takes it, and leaves no gap to cross.
    peek.inert = !byTouch && peek.scrollHeight <= peek.clientHeight;
    const gap = peek.inert ? GAP : 0, below = height <= roomBelow || roomBelow >= roomAbove;
    peek.style.top = `${(below ? bottom + gap : top - height - gap) - origin}px`;
    peek.scrollTop = 0;
  }

  function point(pointed) {
    if (pointed === current && !(byTouch && peek.hidden)) return;
    current = pointed;
    const wanted = pointed ? names(pointed) : [];
    const light = (element) => element.classList.toggle("gb-lit", names(element).some((x) => wanted.includes(x)));
    const [litLines, litEquations] = [lines.filter(light), equations.filter(light)];
    if (!pointed) {
      peek.hidden = true;
    } else if (pointed.matches(".gb-equation")) {
      const seen = new Set(litLines.filter(onScreen).map(holder));
      const unseen = litLines.filter((line) => !seen.has(holder(line)));
      show(unseen.length ? [excerpt(unseen)] : [], pointed, "100vw");
    } else {
      const meant = pointed.hash ? [article.querySelector(pointed.hash)] : litEquations;
      show(meant.some(onScreen) ? [] : meant.filter((x) => x.id).map(copy), pointed, "36rem");
    }
  }

  const follow = (event) => peek.contains(event.target) || point(event.target.closest(POINTABLE));
  // Not pointerover: a focus that scrolls the page would fire it, under a mouse at rest.
  // A finger moves to scroll, so only its taps count.
  document.addEventListener("pointermove", (event) => event.pointerType === "touch" || follow(event));
  for (const type of ["focusin", "click"]) document.addEventListener(type, follow);
  for (const type of ["pointerdown", "pointermove"]) {
    document.addEventListener(type, (event) => (byTouch = event.pointerType === "touch"), { capture: true });
  }
  // The lines stay lit, for a reader who scrolls on to them.
  peek.addEventListener("click", () => byTouch && (peek.hidden = true));
  document.addEventListener("keydown", (event) => event.key === "Escape" && point(null));
  addEventListener("hashchange", () => point(null));
  addEventListener("resize", () => point(null));
}
