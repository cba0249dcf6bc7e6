// The tiles that attention's forward kernel visits under a mask. `tiles` follows its `walk` and `is_edge`.

const TOKENS = 1024;

const FORM = `
  <form class="gb-controls">
    <label class="gb-half" for="gb-lengths">Lengths of the sequences
      <input id="gb-lengths" name="lengths" value="${TOKENS}" autocomplete="off" placeholder="300 200 524"></label>
    <label class="gb-half" for="gb-window"><span>Window: <output name="shown"></output></span>
      <input id="gb-window" name="window" type="range" min="16" max="${TOKENS}" step="16" value="${TOKENS}"></label>
    <label class="gb-half" for="gb-tile">Tile
      <select id="gb-tile" name="tile"><option>32<option selected>64<option>128<option>256</select></label>
    <label class="gb-check"><input name="causal" type="checkbox" checked> Causal</label>
  </form>
  <div class="gb-result gb-tiles">
    <svg role="img"></svg>
    <div class="gb-working" aria-live="polite"></div>
  </div>
  <p class="gb-problem" role="alert" hidden>Give up to 32 lengths, such as 300 200 524, that add up to at most 2,048.</p>`;

const count = (n) => n.toLocaleString("en-US");
const sum = (values) => values.reduce((a, b) => a + b, 0);

function* tiles(length, behind, ahead, size) {
  for (let offset = 0; offset < length; offset += size) {
    const stop = Math.min(offset + size + ahead, length);
    for (let at = Math.floor(Math.max(offset - behind, 0) / size) * size; at < stop; at += size) {
      const isEdge = at < offset + size - 1 - behind || at + size > Math.min(offset + ahead + 1, length);
      yield { offset, at, isEdge };
    }
  }
}

function sequence(start, length, behind, ahead, size) {
  const [back, on] = [Math.min(behind + 1, length), Math.min(ahead, length)];
  const band = [[0, 0], [on, 0], [length, length - on], [length, length], [length - back, length], [0, back]];
  const visited = [...tiles(length, behind, ahead, size)];
  const boxes = visited.map(({ offset, at, isEdge }) => `<rect class="${isEdge ? "gb-cut" : "gb-full"}" x="${at}"
    y="${offset}" width="${Math.min(size, length - at)}" height="${Math.min(size, length - offset)}"/>`);
  const seen = (_, i) => Math.min(i + ahead, length - 1) - Math.max(i - behind, 0) + 1;
  return {
    picture: `<g transform="translate(${start} ${start})">${boxes.join("")}<path d="M${band.join("L")}z"/></g>`,
    visited: visited.length,
    cut: visited.filter((tile) => tile.isEdge).length,
    scores: sum(Array.from({ length }, seen)),
  };
}

export function start(root) {
  root.innerHTML = FORM;
  const fields = root.querySelector("form").elements, svg = root.querySelector("svg");

  function draw() {
    const words = fields.lengths.value.split(/[\s,]+/).filter(Boolean), lengths = words.map(Number), tokens = sum(lengths);
    const isValid = words.every((word) => /^\d+$/.test(word)) && words.length <= 32 && tokens > 0 && tokens <= 2 * TOKENS;
    const window = fields.window.valueAsNumber, size = Number(fields.tile.value);
    fields.shown.value = window === TOKENS ? "none" : window;
    root.querySelector(".gb-problem").hidden = isValid;
    root.querySelector(".gb-result").hidden = !isValid;
    if (!isValid) return;
    const behind = window === TOKENS ? tokens : window - 1, ahead = fields.causal.checked ? 0 : behind;
    const parts = lengths.map((length, i) => sequence(sum(lengths.slice(0, i)), length, behind, ahead, size));
    const [visited, cut, scores] = ["visited", "cut", "scores"].map((name) => sum(parts.map((part) => part[name])));
    const all = Math.ceil(tokens / size) ** 2, margin = tokens / 14;
    svg.setAttribute("viewBox", [-margin, -margin, tokens + 1.1 * margin, tokens + 1.1 * margin]);
    svg.ariaLabel = `The kernel visits ${visited} tiles of the matrix of scores`;
    svg.innerHTML = `<rect class="gb-skipped" width="${tokens}" height="${tokens}"/>
      ${parts.map((part) => part.picture).join("")}
      <g font-size="${margin * 0.55}"><text x="${tokens / 2}" y="${-margin / 3}">keys</text>
        <text transform="rotate(-90)" x="${-tokens / 2}" y="${-margin / 3}">queries</text></g>`;
    root.querySelector(".gb-working").innerHTML = `
      <span><i class="gb-full"></i>Full</span><span><b>${count(visited - cut)}</b>, with no mask to apply</span>
      <span><i class="gb-cut"></i>Cut</span><span><b>${count(cut)}</b>, masked element by element</span>
      <span>Visited</span><span><b>${count(visited)}</b>, where the whole matrix has ${count(all)}</span>
      <span>Useful</span><span><b>${Math.round((100 * scores) / (visited * size * size))}%</b> of their scores</span>
      <div class="gb-note">The outline holds the scores that count. Grey is never loaded.</div>`;
  }

  root.addEventListener("input", draw);
  root.addEventListener("submit", (event) => event.preventDefault());
  draw();
}
