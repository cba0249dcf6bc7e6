// gradbook_reference/budget.py and step_memory.py. A test compares the two over many runs.
import { mixerOf, mlpOf, sum, weightsOf } from "./layer-bytes.js";

const KEEP = 0, MLP = 1, LAYER = 2, TILE = 8192, BLOCK = 128, DEQUANTISED_BYTES = 2 ** 28;
const USABLE = 0.9, FRAGMENT_BYTES = 2 ** 30;
export const CUDA_BYTES = 2 ** 30, REPLAYED_TOKENS = 8192;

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

const trainsAll = (run) => !run.training.includes("lora");
const itemsize = (run) => (run.training === "mixed" ? 4 : 2);

function weightBytes(linears, run, experts = 0) {
  const count = Math.max(experts, 1) * weightsOf(linears);
  if (trainsAll(run)) return [count * itemsize(run), count * itemsize(run)];
  const adapters = 4 * (experts ? experts * run.expertRank : run.rank) * sum(linears.flat());
  const frozen = run.training === "lora" ? 2 * count : Math.floor((count * (experts ? 34 : 33)) / 64);
  return [frozen + adapters, adapters];
}

function layerCost(mixer, mlp, x, { training, tokens }) {
  const copies = 2 * (training === "mixed");
  const withoutMlp = 2 * x + tokens * mixer.kept + copies * weightsOf(mixer.linears);
  const whole = withoutMlp + tokens * mlp.kept + copies * weightsOf(mlp.linears);
  return { kept: [whole, withoutMlp, x], work: [0, mlp.work, mlp.work + mixer.work] };
}

export function step(model, run, cardBytes, family, scratchBytes) {
  const { layers, hidden, vocab, tied } = model, { training, tokens, checkpointing, offload } = run;
  const mixers = Array.from({ length: layers }, (_, i) => mixerOf(model, family, i, run.length)), mlp = mlpOf(model, family);

  const [mixerBytes, trainedMixers] = weightBytes(mixers.flatMap((mixer) => mixer.linears), run);
  const [mlpBytes, trainedMlp] = weightBytes(mlp.linears, run, family.experts);
  const others = ((2 - tied) * vocab + layers * (2 + family.experts) + 1) * hidden * itemsize(run);
  const weights = mixerBytes + layers * mlpBytes + others;
  const trainedLayers = trainedMixers + layers * trainedMlp, gradients = trainedLayers + trainsAll(run) * others;
  const optimizer = stateBytes(gradients, training === "bf16" ? 2 : 4, run.momentBits);

  const x = tokens * hidden * itemsize(run), ends = x + 16 * tokens;
  const head = scratchBytes + (trainsAll(run) + (training === "mixed")) * vocab * hidden * itemsize(run) + 2 * x;
  const costs = mixers.map((mixer) => layerCost(mixer, mlp, x, run));
  const scratch = tokens * Math.max(...[...mixers, mlp].map((block) => block.scratch))
    + (family.experts ? trainedMlp + DEQUANTISED_BYTES * (training === "qlora") : 0);
  const room = Math.trunc(USABLE * (cardBytes - weights)) - FRAGMENT_BYTES - gradients - optimizer - ends;

  function plan(least, tileBytes) {
    const backward = 2 * Math.max(...costs.map((cost) => cost.kept[least])) + 3 * tileBytes + scratch;
    const fromLeast = (figures) => figures.map((_, level) => figures[Math.max(level, least)]);
    const choices = costs.map(({ kept, work }, i) =>
      ({ kept: fromLeast(kept).map((bytes) => bytes - x * (offload && 0 < i && i < layers - 1)), work: fromLeast(work) }));
    const levels = levelsWithin(choices, room - Math.max(head, backward))
      .map((level) => (checkpointing ? LAYER : Math.max(level, least)));
    return { levels, activations: ends + sum(levels.map((level, i) => choices[i].kept[level])), backward };
  }

  const whole = plan(KEEP, 0);
  const inTiles = !family.experts && (offload || !checkpointing) && tokens > 2 * TILE && !whole.levels.includes(KEEP);
  const { levels, activations, backward } = inTiles ? plan(MLP, TILE * mlp.kept) : whole;
  const eager = activations + Math.max(head, backward), pool = activations + backward + trainedLayers;
  const replays = run.replay && 3 * pool <= cardBytes - weights - optimizer && tokens <= REPLAYED_TOKENS && !offload;
  const replay = replays ? pool + head - eager : 0;
  const total = weights + gradients + optimizer + eager + replay;
  const card = CUDA_BYTES + weights + Math.trunc((total - weights + FRAGMENT_BYTES) / USABLE);
  return { weights, gradients, optimizer, activations, head, backward, replay, levels, total, card };
}
