// What the fused head would do with a shape and a workspace, beside what whole logits would take.
import { PARTIAL_SUMS, plan } from "./planner.js";

const MiB = 2 ** 20;
const MODELS = {
  "Llama 3 8B": [4096, 128256],
  "Llama 3 70B": [8192, 128256],
  "Llama 3.2 1B": [2048, 128256],
  "Qwen2.5 0.5B": [896, 151936],
  "Gemma 2 2B": [2304, 256000],
  "Mistral 7B": [4096, 32000],
  "GPT-2": [768, 50257],
};
const WORKSPACES = [0.25, 1, 4, 16, 32, 64, 128, 256, 384, 512, 768, 1024, 2048, 4096, 8192];
const MOST = 2 ** 24; // keeps every product of sizes exact in a double

const count = (n) => n.toLocaleString("en-US");

function bytes(n) {
  const power = Math.min(Math.floor(Math.log2(Math.max(n, 1)) / 10), 5);
  const value = n / 1024 ** power;
  return `${value >= 100 ? count(Math.round(value)) : Number(value.toPrecision(3))} ${["B", "KiB", "MiB", "GiB", "TiB", "PiB"][power]}`;
}

const FORM = `
  <form class="gb-controls">
    <label>Model <select name="model">
      ${Object.keys(MODELS).map((name) => `<option>${name}</option>`).join("")}<option>Other</option>
    </select></label>
    <label>Hidden size <input name="hidden" type="number" min="1" max="${MOST}" value="4096" required></label>
    <label>Vocabulary <input name="vocab" type="number" min="1" max="${MOST}" value="128256" required></label>
    <label>Tokens <input name="tokens" type="number" min="1" max="${MOST}" value="8192" required></label>
    <label class="gb-span" for="gb-workspace"><span>Workspace: <output name="shown"></output></span>
      <input id="gb-workspace" name="workspace" type="range" max="${WORKSPACES.length}" value="${WORKSPACES.length}"></label>
    <label class="gb-check"><input name="frozen" type="checkbox"> Frozen weight</label>
    <label class="gb-check"><input name="fp32" type="checkbox"> Sum dW in float32</label>
  </form>
  <div class="gb-result" aria-live="polite"></div>`;

function bar(label, size, most, color) {
  return `<div class="gb-bar"><span>${label}</span><b>${bytes(size)}</b>
    <i style="width:${(100 * size) / most}%;background:var(--gb-${color})"></i></div>`;
}

// The logits as a rectangle, cut as the plan cuts them, with the one piece that exists at a time.
function pieces({ schedule, step }, tokens, vocab) {
  const byRows = schedule === "precompute";
  const share = `${Math.min((100 * step) / (byRows ? tokens : vocab), 100)}%`;
  const held = step < (byRows ? tokens : vocab) ? "Only the blue piece exists at any time."
    : "They fit in one piece, so all of them exist at once. A smaller workspace cuts them up.";
  return `<div class="gb-logits ${byRows ? "gb-rows" : "gb-columns"}" style="--piece:${share}"><i></i></div>
    <div class="gb-note">The logits: ${count(tokens)} tokens down, ${count(vocab)} classes across.
    ${held}</div>`;
}

function describe(chosen, tokens, vocab, frozen) {
  const early = chosen.schedule === "precompute";
  const number = Math.ceil((early ? tokens : vocab) / chosen.step);
  const piece = (early ? "chunk" : "block") + (number === 1 ? "" : "s");
  const products = (early ? 3 : 4) - frozen;
  return `<b>${early ? "Precompute" : "Recompute"}</b>: ${count(number)} ${piece} of ${count(chosen.step)}
    ${early ? "tokens" : "classes"}, and ${products} matrix products in all.
    ${chosen.fp32Dw ? "The scratch memory includes a float32 copy of dW." : ""}`;
}

function result(fields) {
  const sizes = [fields.tokens, fields.hidden, fields.vocab];
  if (!sizes.every((field) => field.checkValidity())) {
    return `<div class="gb-problem">Each size must be a whole number from 1 to ${count(MOST)}.</div>`;
  }
  const [tokens, hidden, vocab] = sizes.map((field) => field.valueAsNumber);
  const frozen = fields.frozen.checked;
  const partialSums = frozen ? null : fields.fp32.checked ? 1 : PARTIAL_SUMS;
  const chosen = plan({ tokens, hidden, vocab, logitBytes: 2, partialSums, fast: true }, workspace(fields));
  if (chosen.least) {
    return `<div class="gb-problem">The call raises an error: it needs a workspace of at least ${bytes(chosen.least)}.</div>`;
  }
  const most = Math.max(4 * tokens * vocab, chosen.scratchBytes);
  return `${bar("All the logits, in float32", 4 * tokens * vocab, most, "orange")}
    ${bar("All the logits, in bf16", 2 * tokens * vocab, most, "gray")}
    ${bar("gradbook's scratch memory", chosen.scratchBytes, most, "blue")}
    <div class="gb-plan" data-bytes="${chosen.scratchBytes}">${describe(chosen, tokens, vocab, frozen)}</div>
    ${pieces(chosen, tokens, vocab)}`;
}

function workspace(fields) {
  const mib = WORKSPACES[fields.workspace.valueAsNumber];
  return mib === undefined ? null : mib * MiB;
}

export function start(root) {
  root.innerHTML = FORM;
  const form = root.querySelector("form");
  const fields = form.elements;

  function update(changed) {
    if (changed === fields.model && fields.model.value in MODELS) {
      [fields.hidden.value, fields.vocab.value] = MODELS[fields.model.value];
    } else if (changed === fields.hidden || changed === fields.vocab) {
      fields.model.value = "Other";
    }
    fields.shown.value = workspace(fields) === null ? "chosen from the shape (the default)" : bytes(workspace(fields));
    fields.workspace.ariaValueText = fields.shown.value;
    root.querySelector(".gb-result").innerHTML = result(fields);
  }

  form.addEventListener("input", (event) => update(event.target));
  form.addEventListener("submit", (event) => event.preventDefault());
  update();
}
