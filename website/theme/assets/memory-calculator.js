// Whether a training step fits a card, and what the fused head would do with its shape and a workspace.
import { PARTIAL_SUMS, plan } from "./planner.js";
import { USABLE, step } from "./step-memory.js";

const MiB = 2 ** 20, GiB = 2 ** 30;
const CUDA = 512 * MiB; // of the card, before any tensor
const SIZES = ["hidden", "vocab", "layers", "intermediate", "heads", "kvHeads", "headDim"];
const MODELS = { // those sizes, then whether the head is tied to the embedding
  "Llama 3 8B": [4096, 128256, 32, 14336, 32, 8, 128, false],
  "Llama 3 70B": [8192, 128256, 80, 28672, 64, 8, 128, false],
  "Llama 3.2 1B": [2048, 128256, 16, 8192, 32, 8, 64, true],
  "Qwen2.5 0.5B": [896, 151936, 24, 4864, 14, 2, 64, true],
  "Gemma 2 2B": [2304, 256000, 26, 9216, 8, 4, 256, true],
  "Mistral 7B": [4096, 32000, 32, 14336, 32, 8, 128, false],
  "GPT-2": [768, 50257, 12, 2048, 12, 12, 64, true], // as a gated MLP with as many weights
};
const TRAININGS = { bf16: "All weights, in bf16", mixed: "All weights, mixed precision", lora: "LoRA", qlora: "QLoRA" };
const OPTIMIZERS = { "gradbook's AdamW": 16, "gradbook's, 8-bit moments": 8, "PyTorch's AdamW": null };
const WORKSPACES = [0.25, 1, 4, 16, 32, 64, 128, 256, 384, 512, 768, 1024, 2048, 4096, 8192];
const MOST = 2 ** 24; // keeps every product of sizes exact in a double

const count = (n) => n.toLocaleString("en-US");

function bytes(n) {
  const power = Math.min(Math.floor(Math.log2(Math.max(n, 1)) / 10), 5);
  const value = n / 1024 ** power;
  return `${value >= 100 ? count(Math.round(value)) : Number(value.toPrecision(3))} ${["B", "KiB", "MiB", "GiB", "TiB", "PiB"][power]}`;
}

const number = (label, name, value, most = MOST) =>
  `<label>${label} <input name="${name}" type="number" min="1" max="${most}" value="${value}" required></label>`;

const FORM = `
  <form class="gb-controls">
    <label>Model <select name="model">
      ${Object.keys(MODELS).map((name) => `<option>${name}</option>`).join("")}<option>Other</option>
    </select></label>
    ${number("Hidden size", "hidden", 4096)} ${number("Vocabulary", "vocab", 128256)}
    ${number("Layers", "layers", 32, 512)} ${number("MLP width", "intermediate", 14336)}
    ${number("Query heads", "heads", 32)} ${number("KV heads", "kvHeads", 8)} ${number("Head size", "headDim", 128)}
    <label>Training <select name="training">
      ${Object.entries(TRAININGS).map(([value, name]) => `<option value="${value}">${name}</option>`).join("")}
    </select></label>
    <label>Optimizer <select name="optimizer">
      ${Object.keys(OPTIMIZERS).map((name) => `<option>${name}</option>`).join("")}
    </select></label>
    ${number("Sequences", "rows", 4, 2 ** 12)} ${number("Tokens in each", "sequenceLength", 2048)}
    ${number("Card, GiB", "card", 80)}
    <label class="gb-check"><input name="tied" type="checkbox"> Head tied to the embedding</label>
    <label class="gb-check"><input name="offload" type="checkbox"> Offload each layer's input</label>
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
  const many = Math.ceil((early ? tokens : vocab) / chosen.step);
  const piece = (early ? "chunk" : "block") + (many === 1 ? "" : "s");
  const products = (early ? 3 : 4) - frozen;
  return `<b>${early ? "Precompute" : "Recompute"}</b>: ${count(many)} ${piece} of ${count(chosen.step)}
    ${early ? "tokens" : "classes"}, and ${products} matrix products in all.
    ${chosen.fp32Dw ? "The scratch memory includes a float32 copy of dW." : ""}`;
}

function verdict(s, smallest, card) {
  const least = Math.ceil((CUDA + smallest.weights + (smallest.total - smallest.weights) / USABLE) / GiB);
  const needs = `With every layer recomputed, it needs a card of ${count(least)} GiB.`;
  if (card >= least * GiB) {
    const [kept, mlps, whole] = [0, 1, 2].map((level) => s.levels.filter((x) => x === level).length);
    return `<b>It fits.</b> Layers kept whole: ${kept}. With the MLP recomputed: ${mlps}. Recomputed whole: ${whole}. ${needs}`;
  }
  if (card >= CUDA + smallest.total) return `<b>It may not fit</b>: too little is left for the allocator's fragments. ${needs}`;
  return `<b>It does not fit.</b> ${needs}`;
}

function wholeStep(fields, tokens, scratchBytes) {
  const model = { ...Object.fromEntries(SIZES.map((name) => [name, fields[name].valueAsNumber])), tied: fields.tied.checked };
  const training = fields.training.value, length = fields.sequenceLength.valueAsNumber;
  const momentBits = OPTIMIZERS[fields.optimizer.value];
  const within = (room) => step(model, training, tokens, length, room, fields.offload.checked, scratchBytes, momentBits);
  const warning = training === "bf16" && momentBits === null
    ? `<div class="gb-note">On bf16 weights, PyTorch's AdamW rounds small updates away.</div>` : "";
  const card = fields.card.valueAsNumber * GiB;
  const s = within(card - CUDA), most = Math.max(s.total, card);
  return `${bar("Weights", s.weights, most, "gray")} ${bar("Gradients", s.gradients, most, "gray")}
    ${bar("AdamW's state", s.optimizer, most, "gray")} ${bar("Activations kept for backward", s.activations, most, "blue")}
    ${bar(`The larger of the head (${bytes(s.head)}) and one layer's backward`, Math.max(s.head, s.backward), most, "blue")}
    ${bar("<b>Total</b>", s.total, most, "orange")}
    <div class="gb-total" data-bytes="${s.total}">${verdict(s, within(0), card)}</div>${warning}`;
}

function result(fields) {
  const invalid = [...fields].find((field) => !field.checkValidity());
  if (invalid) {
    const label = invalid.labels[0].textContent.trim();
    return `<div class="gb-problem">${label} must be a whole number from 1 to ${count(Number(invalid.max))}.</div>`;
  }
  const tokens = fields.rows.valueAsNumber * fields.sequenceLength.valueAsNumber;
  if (tokens > MOST) return `<div class="gb-problem">A step may have at most ${count(MOST)} tokens.</div>`;
  const [hidden, vocab] = [fields.hidden, fields.vocab].map((field) => field.valueAsNumber);
  const frozen = fields.frozen.checked;
  const partialSums = frozen ? null : fields.fp32.checked ? 1 : PARTIAL_SUMS;
  const chosen = plan({ tokens, hidden, vocab, logitBytes: 2, partialSums, fast: true }, workspace(fields));
  if (chosen.least) {
    return `<div class="gb-problem">The call raises an error: it needs a workspace of at least ${bytes(chosen.least)}.</div>`;
  }
  const most = Math.max(4 * tokens * vocab, chosen.scratchBytes);
  return `${wholeStep(fields, tokens, chosen.scratchBytes)}
    ${bar("All the logits, in float32", 4 * tokens * vocab, most, "orange")}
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
      const sizes = MODELS[fields.model.value];
      SIZES.forEach((name, i) => (fields[name].value = sizes[i]));
      fields.tied.checked = sizes.at(-1);
    } else if ([...SIZES, "tied"].includes(changed?.name)) {
      fields.model.value = "Other";
    } else if (changed === fields.training) {
      fields.frozen.checked = fields.training.value.includes("lora");
    }
    fields.shown.value = workspace(fields) === null ? "chosen from the shape (the default)" : bytes(workspace(fields));
    fields.workspace.ariaValueText = fields.shown.value;
    root.querySelector(".gb-result").innerHTML = result(fields);
  }

  form.addEventListener("input", (event) => update(event.target));
  form.addEventListener("submit", (event) => event.preventDefault());
  update();
}
