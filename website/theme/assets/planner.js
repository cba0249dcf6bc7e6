// gradbook_reference/planner.py, for a scalar loss on a GPU. A test compares the two over many shapes.

const TILE = 128, CHUNK = 2048, SMALL = 2 ** 26, LONG = 8 * CHUNK, BREAK_EVEN = 512, NARROWEST = 16;
const WORKSPACE = 2 ** 27;
export const PARTIAL_SUMS = 8;

const roundUp = (a, multiple) => Math.ceil(a / multiple) * multiple;

// `partialSums` is null if dW is not rounded; `workspace` is null if the planner is to choose.
export function plan({ tokens, hidden, vocab, logitBytes, partialSums, fast }, workspace) {
  const tileBytes = fast ? 2 * Math.max(logitBytes, 4) : 0;
  const tokenBytes = roundUp(vocab, 64) * logitBytes + Math.ceil(vocab / TILE) * tileBytes;
  const fp32DwBytes = 4 * vocab * hidden;
  const leastChunk = partialSums === null ? 1 : Math.max(Math.ceil(tokens / partialSums), 1);

  function largestChunk() {
    if (workspace === null) {
      const fills = Math.floor(WORKSPACE / (tokenBytes + 4 * hidden));
      const chunk = Math.max(CHUNK * (vocab * hidden < SMALL || tokens >= LONG ? 2 : 1), fills);
      return (leastChunk - chunk) * tokenBytes > fp32DwBytes ? [chunk, true] : [Math.max(chunk, leastChunk), false];
    }
    const fits = Math.floor(workspace / tokenBytes);
    return fits >= leastChunk ? [fits, false] : [Math.floor((workspace - fp32DwBytes) / tokenBytes), true];
  }

  function precompute() {
    const [most, fp32Dw] = largestChunk();
    let step = Math.ceil(tokens / Math.max(Math.ceil(tokens / most), 1));
    if (roundUp(step, 128) <= Math.min(most, tokens)) step = roundUp(step, 128);
    return { schedule: "precompute", step, scratchBytes: step * tokenBytes + fp32Dw * fp32DwBytes, fp32Dw };
  }

  function recompute() {
    const fits = Math.max(Math.floor(workspace / (Math.max(tokens, 1) * logitBytes)), NARROWEST);
    const whole = roundUp(vocab, NARROWEST);
    const step = fits >= whole ? whole : fits - (fits % (fits >= 2 * TILE ? 2 * TILE : NARROWEST));
    return { schedule: "recompute", step, scratchBytes: step * tokens * logitBytes, fp32Dw: false };
  }

  if (workspace === null) return precompute();
  const oneBlock = tokens * NARROWEST * logitBytes;
  const oneChunk = Math.min(leastChunk * tokenBytes, fp32DwBytes + tokenBytes);
  const least = Math.min(oneBlock, oneChunk);
  if (workspace < least) return { least };
  const efficient = largestChunk()[0] >= Math.max(Math.min(tokens, BREAK_EVEN), 1);
  return workspace >= oneChunk && (efficient || workspace < oneBlock) ? precompute() : recompute();
}
