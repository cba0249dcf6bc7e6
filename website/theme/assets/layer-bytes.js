// gradbook_reference/layer_bytes.py. A test compares the two over many models.

const CHUNK = 64;
export const LLAMA =
  { experts: 0, active: 0, headNorms: 0, outputNorms: false, outputGate: false, period: 1, delta: null, wide: null };

export const sum = (values) => values.reduce((a, b) => a + b, 0);
export const weightsOf = (linears) => sum(linears.map(([inputs, outputs]) => inputs * outputs));

function attention({ hidden, heads, kvHeads, headDim }, { headNorms, outputGate }, length, kvProjections) {
  const q = heads * headDim, kv = kvHeads * headDim;
  const linears = [[hidden, q * (1 + outputGate)], [q, hidden], ...Array(kvProjections).fill([hidden, kv])];
  const values = 2 * q + 2 * kv + outputGate * 3 * q + sum([q, kv, kv].slice(0, Math.min(headNorms, 1 + kvProjections)));
  const statistics = heads + sum([heads, kvHeads, kvHeads].slice(0, headNorms));
  return { linears, kept: 2 * values + 4 * statistics, scratch: 0, work: length * q };
}

function deltaRule(hidden, keyHeads, heads, headDim) {
  const v = heads * headDim, qkv = 2 * keyHeads * headDim + v;
  const scratch = Math.floor((2 * v * headDim) / CHUNK) + 4 * v + 4 * heads * CHUNK;
  const linears = [[hidden, qkv], [hidden, v], [v, hidden]];
  return { linears, kept: 2 * (2 * qkv + 3 * v) + 18 * heads, scratch: 2 * scratch, work: 0 };
}

export function mixerOf(model, family, index, length) {
  const { period, delta, wide, outputNorms } = family, isGlobal = (index + 1) % period === 0;
  const block = delta && !isGlobal ? deltaRule(model.hidden, ...delta)
    : wide && isGlobal ? attention({ ...model, kvHeads: wide[0], headDim: wide[1] }, family, length, 1)
    : attention(model, family, length, 2);
  const norms = 2 * 4 + outputNorms * 2 * (2 * model.hidden + 4);
  return { ...block, kept: block.kept + norms, work: block.work + weightsOf(block.linears) };
}

export function mlpOf({ hidden, intermediate: width }, { experts, active }) {
  if (!experts) {
    return { linears: [[hidden, width], [hidden, width], [width, hidden]], kept: 4 * width, scratch: 0, work: 2 * width * hidden };
  }
  return {
    linears: [[hidden, 2 * width], [width, hidden]],
    kept: 4 * width * active + 2 * hidden + 4 * experts + 32 * active,
    scratch: 2 * (hidden + width) * active,
    work: 2 * width * hidden * active,
  };
}
