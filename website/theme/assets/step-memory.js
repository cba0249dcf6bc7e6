// gradbook_reference/budget.py and step_memory.py. A test compares the two over many runs.

const KEEP = 0, MLP = 1, LAYER = 2, TILE = 8192, RANK = 16, BLOCK = 128;
export const USABLE = 0.9;

const sum = (values) => values.reduce((a, b) => a + b, 0);
const running = (values) => values.reduce((sums, value, i) => (sums.push(sums[i] + value), sums), [0]);

function levelsWithin(costs, budget) {
  const n = costs.length;
  const [kept, work] = ["kept", "work"].map((figure) =>
    [KEEP, MLP, LAYER].map((level) => running(costs.map((cost) => cost[figure][level]))));
  const total = (sums, a, b) => sums[LAYER][a] + sums[MLP][b] - sums[MLP][a] + sums[KEEP][n] - sums[KEEP][b];
  let best = null;
  for (let a = 0; a <= n; a++) {
    let b = a;
    while (b <= n && total(kept, a, b) > budget) b++;
    if (b <= n && (best === null || total(work, a, b) < total(work, ...best))) best = [a, b];
  }
  const [a, b] = best ?? [n, n];
  return costs.map((_, i) => (i < a ? LAYER : i < b ? MLP : KEEP));
}

function stateBytes(trained, itemsize, momentBits) {
  if (momentBits === null) return 2 * trained;
  const count = trained / itemsize;
  const moments = momentBits === 8 ? 2 * count + 12 * Math.ceil(count / BLOCK) : 2 * trained;
  return moments + (itemsize === 2 ? count : 0);
}

// `training` is "bf16", "mixed", "lora" or "qlora", and `scratchBytes` is the head's.
// `momentBits` is that of gradbook's AdamW, or null for PyTorch's.
export function step(model, training, tokens, length, cardBytes, offload, scratchBytes, momentBits) {
  const { layers, hidden, intermediate, heads, kvHeads, headDim, vocab, tied } = model;
  const mixed = training === "mixed", full = !training.includes("lora"), size = mixed ? 4 : 2;
  const q = heads * headDim, kv = kvHeads * headDim;
  const attentionWeights = 2 * hidden * (q + kv), mlpWeights = 3 * hidden * intermediate;

  const projections = layers * (attentionWeights + mlpWeights);
  const others = (2 - tied) * vocab * hidden + (2 * layers + 1) * hidden;
  const adapters = 4 * layers * RANK * (7 * hidden + 2 * (q + kv) + 3 * intermediate);
  const frozen = training === "qlora" ? Math.floor((projections * 33) / 64) : 2 * projections;
  const trained = full ? (projections + others) * size : adapters;
  const weights = full ? trained : frozen + 2 * others + adapters;

  const x = tokens * hidden * size;
  const attention = tokens * (4 * (q + kv) + 4 * (heads + 2)) + x + mixed * 2 * attentionWeights;
  const mlp = tokens * 4 * intermediate + mixed * 2 * mlpWeights;
  const mlpWork = 2 * intermediate * hidden; // for each token, which keeps the sums exact in a double
  const kept = [x + attention + mlp, x + attention, x], work = [0, mlpWork, mlpWork + attentionWeights + length * q];
  const costs = Array.from({ length: layers }, (_, i) =>
    ({ kept: kept.map((bytes) => bytes - x * (offload && 0 < i && i < layers - 1)), work }));

  const head = scratchBytes + (full + mixed) * vocab * hidden * size + 2 * x;
  const optimizer = stateBytes(trained, training === "bf16" ? 2 : 4, momentBits);
  const ends = x + 16 * tokens, room = Math.trunc(USABLE * (cardBytes - weights)) - trained - optimizer;
  let backward = 2 * kept[KEEP];
  let levels = levelsWithin(costs, room - Math.max(head, backward) - ends);
  if (tokens > 2 * TILE && !levels.includes(KEEP)) {
    backward = 2 * kept[MLP] + 3 * TILE * 4 * intermediate;
    const fromMlp = (figures) => [figures[MLP], figures[MLP], figures[LAYER]];
    const tiled = costs.map((cost) => ({ kept: fromMlp(cost.kept), work: fromMlp(cost.work) }));
    levels = levelsWithin(tiled, room - Math.max(head, backward) - ends).map((level) => Math.max(level, MLP));
  }
  const activations = ends + sum(levels.map((level, i) => costs[i].kept[level]));
  const total = weights + trained + optimizer + activations + Math.max(head, backward);
  return { weights, gradients: trained, optimizer, activations, head, backward, levels, total };
}
