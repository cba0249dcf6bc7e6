// Whether a training step fits a card, and what the fused head would do with its shape and a workspace.
import { LLAMA } from "./layer-bytes.js";
import { MODELS, SIZES } from "./models.js";
import { PARTIAL_SUMS, plan } from "./planner.js";
import { CUDA_BYTES, REPLAYED_TOKENS, step } from "./step-memory.js";

const MiB = 2 ** 20, GiB = 2 ** 30;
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

const number = (label, name, value, most = MOST, least = 1) =>
  `<label>${label} <input name="${name}" type="number" min="${least}" max="${most}" value="${value}" required></label>`;
const half = (field) => field.replace("<label", '<label class="gb-half"');
const check = (label, name, checked = "") =>
  `<label class="gb-check"><input name="${name}" type="checkbox" ${checked}> ${label}</label>`;

const FORM = `
  <form class="gb-controls">
    <label class="gb-half">Model <select name="model">
      ${Object.keys(MODELS).map((name) => `<option>${name}</option>`).join("")}
    </select></label>
    ${half(number("Card, GiB", "card", 80))}
    <label class="gb-half">Training <select name="training">
      ${Object.entries(TRAININGS).map(([value, name]) => `<option value="${value}">${name}</option>`).join("")}
    </select></label>
    <label class="gb-half">Optimizer <select name="optimizer">
      ${Object.keys(OPTIMIZERS).map((name) => `<option>${name}</option>`).join("")}
    </select></label>
    ${number("Sequences", "rows", 4, 2 ** 12)} ${number("Tokens in each", "sequenceLength", 2048)}
    ${number("LoRA's rank", "rank", 16, 1024)} ${number("Its rank on experts", "expertRank", 4, 1024, 0)}
    ${number("Layers", "layers", 32, 512)} ${number("Hidden size", "hidden", 4096)}
    ${number("Vocabulary", "vocab", 128256)} ${number("Head size", "headDim", 128)}
    ${number("Query heads", "heads", 32)} ${number("KV heads", "kvHeads", 8)}
    ${number("Experts", "experts", 0, 4096, 0)} ${number("Experts for a token", "active", 1, 4096)}
    ${half(number("MLP or expert width", "intermediate", 14336))} ${check("Head tied to the embedding", "tied")}
    ${check('Checkpointing, not "auto"', "checkpointing")} ${check("Offload each layer's input", "offload")}
    ${check("Replay from CUDA graphs", "replay", "checked")}
    <label class="gb-span" for="gb-workspace"><span>Workspace: <output name="shown"></output></span>
      <input id="gb-workspace" name="workspace" type="range" max="${WORKSPACES.length}" value="${WORKSPACES.length}"></label>
    ${check("Frozen weight", "frozen")} ${check("Sum dW in float32", "fp32")}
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
  const least = Math.ceil(smallest.card / GiB);
  const needs = `With every layer recomputed, it needs a card of ${count(least)}&nbsp;GiB.`;
  if (card >= least * GiB) {
    if (s.replay && card < s.card) return `<b>It may not fit</b> beside replay's pool. Without replay it fits. ${needs}`;
    const [kept, mlps, whole] = [0, 1, 2].map((level) => s.levels.filter((x) => x === level).length);
    return `<b>It fits.</b> Layers kept whole: ${kept}. With the MLP recomputed: ${mlps}. Recomputed whole: ${whole}. ${needs}`;
  }
  // Without accumulation, the gradients appear only as the activations go.
  const lowest = Math.max(smallest.total - smallest.gradients, s.weights + s.gradients + s.optimizer);
  if (card >= CUDA_BYTES + lowest) return `<b>It may not fit</b>: the margin is too small. ${needs}`;
  return `<b>It does not fit.</b> ${needs}`;
}

function notes(fields, run, s) {
  const [sizes, tied, differences] = MODELS[fields.model.value], { experts, active } = { ...LLAMA, ...differences };
  const isEdited = SIZES.some((name, i) => fields[name].valueAsNumber !== sizes[i]) || fields.tied.checked !== tied
    || fields.experts.valueAsNumber !== experts || (experts > 0 && fields.active.valueAsNumber !== active);
  const why = run.offload ? "it offloads" : run.tokens > REPLAYED_TOKENS ? `it has more than ${count(REPLAYED_TOKENS)} tokens`
    : "the graphs' pool would take over a third of the free memory";
  return [
    isEdited && `This model has your sizes, and the kinds of layer of ${fields.model.value}.`,
    run.replay && !s.replay && `This step is not replayed, since ${why}.`,
    run.training === "bf16" && run.momentBits === null && "On bf16 weights, PyTorch's AdamW rounds small updates away.",
  ].filter(Boolean).map((note) => `<div class="gb-note">${note}</div>`).join("");
}

function wholeStep(fields, tokens, scratchBytes) {
  const numbers = (...names) => Object.fromEntries(names.map((name) => [name, fields[name].valueAsNumber]));
  const checks = (...names) => Object.fromEntries(names.map((name) => [name, fields[name].checked]));
  const model = { ...numbers(...SIZES), ...checks("tied") };
  const family = { ...LLAMA, ...MODELS[fields.model.value][2], ...numbers("experts", "active") };
  const run = {
    training: fields.training.value, tokens, length: fields.sequenceLength.valueAsNumber,
    momentBits: OPTIMIZERS[fields.optimizer.value], ...numbers("rank", "expertRank"), ...checks("checkpointing", "offload", "replay"),
  };
  const within = (room) => step(model, run, room, family, scratchBytes);
  const card = fields.card.valueAsNumber * GiB;
  const s = within(card - CUDA_BYTES), most = Math.max(s.total, card);
  return `${bar("Weights", s.weights, most, "gray")} ${bar("Gradients", s.gradients, most, "gray")}
    ${bar("AdamW's state", s.optimizer, most, "gray")} ${bar("Activations kept for backward", s.activations, most, "blue")}
    ${bar(`The larger of the head (${bytes(s.head)}) and one layer's backward`, Math.max(s.head, s.backward), most, "blue")}
    ${s.replay ? bar("What replay's pool adds", s.replay, most, "blue") : ""}
    ${bar("<b>Total</b>", s.total, most, "orange")}
    <div class="gb-total" data-bytes="${s.total}">${verdict(s, within(0), card)}</div>
    <div class="gb-notes">${notes(fields, run, s)}</div>`;
}

function result(fields) {
  const invalid = [...fields].find((field) => !field.checkValidity());
  if (invalid) {
    const label = invalid.labels[0].textContent.trim();
    return `<div class="gb-problem">${label} must be a whole number from ${invalid.min} to ${count(Number(invalid.max))}.</div>`;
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
    if (changed === fields.model) {
      const [sizes, tied, { experts = 0, active = 1 }] = MODELS[fields.model.value];
      SIZES.forEach((name, i) => (fields[name].value = sizes[i]));
      [fields.tied.checked, fields.experts.value, fields.active.value] = [tied, experts, active];
    } else if (changed === fields.training) {
      fields.frozen.checked = fields.training.value.includes("lora");
    }
    fields.rank.disabled = !fields.training.value.includes("lora");
    fields.active.disabled = !(fields.experts.valueAsNumber > 0);
    fields.expertRank.disabled = fields.rank.disabled || fields.active.disabled;
    fields.shown.value = workspace(fields) === null ? "chosen from the shape (the default)" : bytes(workspace(fields));
    fields.workspace.ariaValueText = fields.shown.value;
    root.querySelector(".gb-result").innerHTML = result(fields);
  }

  form.addEventListener("input", (event) => update(event.target));
  form.addEventListener("submit", (event) => event.preventDefault());
  update();
}
