// Online logsumexp, a block at a time: the pair (top, total) of gradbook_reference/logsumexp.py.

const ROWS = {
  "A rising maximum": "1 2 0 1 3 2.5 1 0 2 5 4 1 3 0 4.5 2",
  "Too large for exp": "1000 1001 999 1000 1002 998 1001 1000 997 1003 1002 999",
  "Masked at the start": "-inf -inf -inf -inf 1 -inf 2 0 3 1 -inf 2",
};
const MOST = 24;

const FORM = `
  <form class="gb-controls">
    <label class="gb-half">Example <select name="example">
      ${Object.keys(ROWS).map((name) => `<option>${name}</option>`).join("")}</select></label>
    <label class="gb-half">Block size <select name="block">
      <option>1</option><option>2</option><option selected>4</option><option>8</option></select></label>
    <label class="gb-span">The row, u <input name="row" value="${Object.values(ROWS)[0]}" spellcheck="false"></label>
    <div class="gb-span gb-buttons">
      <button name="back" type="button">Back</button><button name="next" type="button" class="gb-main">Next block</button>
      <output name="progress"></output>
    </div>
  </form>
  <div class="gb-problem" hidden>Give 1 to ${MOST} numbers, with spaces between them. A masked one is -inf.</div>
  <div class="gb-result">
    <div class="gb-note">The terms of the sum, exp(u − m). A new maximum shrinks them all.</div>
    <div class="gb-terms"></div><div class="gb-working" aria-live="polite"></div>
  </div>`;

const text = (x) => (x === -Infinity ? "−∞" : `${Number(x.toFixed(4))}`.replace("-", "−"));
const bracketed = (x) => (x < 0 ? `(${text(x)})` : text(x));
const finite = (top) => (top === -Infinity ? 0 : top); // −∞ − (−∞) would be NaN
const sumOfExps = (values, shift) => values.reduce((sum, u) => sum + Math.exp(u - shift), 0);

function parse(row) {
  const words = row.replaceAll("−", "-").split(/[\s,]+/).filter(Boolean);
  const values = words.map((word) => (/^-(inf|∞)$/i.test(word) ? -Infinity : Number(word)));
  return values.length > 0 && values.length <= MOST && values.every((u) => u < Infinity) ? values : null;
}

// The state before any block, and after each.
function merges(values, size) {
  const states = [{ top: -Infinity, total: 0 }];
  for (let first = 0; first < values.length; first += size) {
    const old = states.at(-1), block = values.slice(first, first + size);
    const top = Math.max(old.top, ...block), shift = finite(top);
    const rescale = Math.exp(old.top - shift), added = sumOfExps(block, shift);
    states.push({ top, total: old.total * rescale + added, old, block, shift, rescale, added });
  }
  return states;
}

function working({ top, total, old, block, shift, rescale, added }, isLast) {
  const equals = (value) => (Number(value.toFixed(4)) === value ? "=" : "≈");
  const line = (name, formula, value) => `<span>${name}</span><span>${formula && `${formula} ${equals(value)} `}<b>${text(value)}</b></span>`;
  if (!old) return line("maximum m", "", top) + line("sum S", "", total);
  const note = top === -Infinity ? "Nothing finite yet, so subtract 0: −∞ minus itself would be NaN."
    : top === old.top ? "The maximum stands, so the old sum is left as it is."
    : old.top === -Infinity ? "The first maximum. There is no old sum to shrink."
    : "A new maximum: one multiplication moves the whole old sum to the new scale.";
  return line("maximum m", `max(${text(old.top)}, ${text(Math.max(...block))})`, top)
    + line("rescale", `exp(${text(old.top)} − ${bracketed(shift)})`, rescale)
    + line("sum S", `${text(old.total)} × ${text(rescale)} + ${text(added)}`, total)
    + (isLast ? line("result", `${text(shift)} + log ${text(total)}`, shift + Math.log(total)) : "")
    + `<div class="gb-note">${note}</div>`;
}

// On a phone the row scrolls. Keep the block being read in the middle of it.
function followBlock(terms) {
  const now = [...terms.querySelectorAll(".gb-now")].map((term) => term.getBoundingClientRect());
  const row = terms.getBoundingClientRect();
  terms.scrollLeft = now.length ? terms.scrollLeft + (now[0].left + now.at(-1).right - row.left - row.right) / 2 : 0;
}

export function start(root) {
  root.innerHTML = FORM;
  const fields = root.querySelector("form").elements;
  const part = (name) => root.querySelector(`.gb-${name}`);
  let values, size, states, step;

  function draw() {
    const state = states[step], last = states.length - 1;
    part("terms").querySelectorAll("div").forEach((term, i) => {
      const block = Math.floor(i / size) + 1;
      term.className = block < step ? "gb-past" : block === step ? "gb-now" : "";
      term.style.setProperty("--share", block <= step ? Math.exp(values[i] - finite(state.top)) : 0);
    });
    followBlock(part("terms"));
    part("working").innerHTML = working(state, step === last);
    fields.progress.value = `${step} of ${last} read`;
    fields.back.disabled = step === 0;
    fields.next.textContent = step === last ? "Start again" : "Next block";
  }

  function restart() {
    [values, size] = [parse(fields.row.value), Number(fields.block.value)];
    part("problem").hidden = values !== null;
    part("result").hidden = fields.back.disabled = fields.next.disabled = values === null;
    fields.progress.value = "";
    if (values === null) return;
    [states, step] = [merges(values, size), 1];
    const gap = (i) => (i > 0 && i % size === 0 ? "<hr>" : "");
    part("terms").innerHTML = values.map((u, i) => `${gap(i)}<div><i></i><span>${text(u)}</span></div>`).join("");
    draw();
  }

  root.addEventListener("input", (event) => {
    if (event.target === fields.example) fields.row.value = ROWS[fields.example.value];
    restart();
  });
  root.addEventListener("submit", (event) => event.preventDefault());
  for (const [button, by] of [[fields.next, 1], [fields.back, -1]]) {
    button.addEventListener("click", () => {
      step = (step + by) % states.length;
      draw();
    });
  }
  restart();
}
