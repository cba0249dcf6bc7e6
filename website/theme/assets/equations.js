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

// The panes and the cells that hold these lines, as panes with nothing else in them.
function excerpt(lines) {
  const panes = div("gb-panes");
  for (const pane of new Set(lines.map(holder))) {
    const isCell = pane.matches(".gb-cell");
    const code = isCell ? div("gb-code highlight") : pane.querySelector(".gb-code").cloneNode();
    const own = lines.filter((line) => pane.contains(line));
    const indent = Math.min(...own.map((line) => line.textContent.search(/\S/)));
    for (const line of own.map(copy)) {
      line.className = "gb-line gb-lit";
      line.innerHTML = line.innerHTML.slice(indent);
      line.style.setProperty("--i", `${line.textContent.search(/\S/)}ch`);
      code.append(line);
    }
    const title = isCell ? div("gb-title", "A cell of this lesson") : copy(pane.querySelector(".gb-title"));
    panes.appendChild(isCell ? div("gb-pane") : pane.cloneNode()).append(title, code);
  }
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
