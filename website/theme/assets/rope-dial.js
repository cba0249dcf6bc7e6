// One pair of features, turned by its position's angle; and its gradient, turned back.

const DIM = 16, BASE = 10000, LAST = 64;
const X = [0.8, 0.3], DY = [-0.3, 0.7];

const FORM = `
  <form class="gb-controls">
    <label class="gb-half" for="gb-position"><span>Position: <output name="p"></output></span>
      <input id="gb-position" name="position" type="range" max="${LAST}" value="4"></label>
    <label class="gb-half" for="gb-pair"><span>Pair: <output name="i"></output></span>
      <input id="gb-pair" name="pair" type="range" max="${DIM / 2 - 1}" value="1"></label>
    <label class="gb-check gb-span"><input name="undo" type="checkbox"> Give backward y itself, as dy</label>
  </form>
  <div class="gb-result">
    <div class="gb-dials">
      <div><b>Forward: turn by θ</b><svg viewBox="-125 -125 250 250" role="img"></svg></div>
      <div><b>Backward: turn by −θ</b><svg viewBox="-125 -125 250 250" role="img"></svg></div>
    </div>
    <div class="gb-working" aria-live="polite"></div>
  </div>`;

const turn = ([a, b], angle) => [a * Math.cos(angle) - b * Math.sin(angle), a * Math.sin(angle) + b * Math.cos(angle)];
const text = (x) => x.toFixed(3).replace(/^-(?=0\.000)/, "").replace("-", "−");
const pair = (v) => `(${v.map(text).join(", ")})`;
const at = ([a, b], scale = 1) => [100 * a * scale, -100 * b * scale];

function arrow(v, label, color, side) {
  const [x, y] = at(turn(v, 0.14 * side), 1 + 0.19 / Math.hypot(...v));
  const head = [at(v), at(turn(v, 0.055), 0.88), at(turn(v, -0.055), 0.88)];
  return `<g style="color:var(--gb-${color})" fill="currentColor">
    <path d="M0 0L${at(v, 0.9)}" stroke="currentColor" stroke-width="2.5" stroke-linecap="round"/>
    <path d="M${head.join("L")}z"/><text x="${x}" y="${y}">${label}</text></g>`;
}

// The arc is a spiral, so that whole turns show.
function dial(v, angle, [from, to], color) {
  const steps = Math.ceil(Math.abs(angle) * 12) + 1, growth = Math.min(0.015 * Math.abs(angle), 0.45);
  const arc = Array.from({ length: steps + 1 }, (_, k) => at(turn(v, (angle * k) / steps), 0.35 + (growth * k) / steps));
  const side = angle < 0 || Object.is(angle, -0) ? -1 : 1;
  return `<g fill="none" stroke="var(--md-default-fg-color--lightest)">
      <circle r="${100 * Math.hypot(...v)}"/><path d="M-112 0H112M0-112V112"/></g>
    <path d="M${arc.join("L")}" fill="none" stroke="var(--gb-${color})" opacity=".6"/>
    ${arrow(v, from, "gray", -side)}${arrow(turn(v, angle), to, color, side)}`;
}

export function start(root) {
  root.innerHTML = FORM;
  const fields = root.querySelector("form").elements;
  const [forward, backward] = root.querySelectorAll("svg");

  function draw() {
    const position = fields.position.valueAsNumber, i = fields.pair.valueAsNumber;
    const rate = BASE ** ((-2 * i) / DIM), angle = position * rate;
    const y = turn(X, angle), dy = fields.undo.checked ? y : DY, dx = turn(dy, -angle);
    const dot = (u, v) => text(u[0] * v[0] + u[1] * v[1]);
    fields.p.value = position;
    fields.i.value = i;
    forward.innerHTML = dial(X, angle, ["x", "y"], "blue");
    backward.innerHTML = dial(dy, -angle, ["dy", "dx"], "orange");
    forward.ariaLabel = `x turns by ${text(angle)} radians to y`;
    backward.ariaLabel = `dy turns back by ${text(angle)} radians to dx`;
    root.querySelector(".gb-working").innerHTML = `
      <span>θ</span><span>${position} × ${Number(rate.toPrecision(6))} ≈ <b>${text(angle)}</b> radians</span>
      <span>x → y</span><span>${pair(X)} → <b>${pair(y)}</b></span>
      <span>dy → dx</span><span>${pair(dy)} → <b>${pair(dx)}</b></span>
      <div class="gb-note">${fields.undo.checked ? "dx is x again: backward is the inverse of forward."
        : `x · dx = ${dot(X, dx)} and y · dy = ${dot(y, dy)}: backward is the transpose of forward.`}</div>`;
  }

  // Dragging on the forward dial picks the nearby position whose y points at the finger.
  function drag(event) {
    if (!event.buttons) return;
    forward.setPointerCapture(event.pointerId);
    const box = forward.getBoundingClientRect();
    const wanted = Math.atan2(box.y + box.height / 2 - event.clientY, event.clientX - box.x - box.width / 2);
    const rate = BASE ** ((-2 * fields.pair.valueAsNumber) / DIM), position = fields.position.valueAsNumber;
    const ahead = wanted - Math.atan2(X[1], X[0]) - position * rate;
    fields.position.value = position + Math.round(Math.atan2(Math.sin(ahead), Math.cos(ahead)) / rate);
    draw();
  }

  root.addEventListener("input", draw);
  forward.addEventListener("pointerdown", drag);
  forward.addEventListener("pointermove", drag);
  draw();
}
