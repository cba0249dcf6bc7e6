"""Which schedule the fused head follows, and in pieces of what size. Integer arithmetic only.

**Precompute** goes through the tokens in chunks and makes the gradients in the forward pass: three matmuls,
but each chunk reads and writes all of dW. **Recompute** goes through the classes in blocks and makes the
logits again in the backward pass: four matmuls, very little memory, and any upstream gradient.
"""

from typing import NamedTuple

from gradbook_reference.linear_cross_entropy import TILE
from gradbook_reference.pieces import ceil_div

CHUNK = 2048  # tokens: enough arithmetic in a chunk to hide the time of reading and writing dW
SMALL = 2**26  # weights: a smaller head outruns the host, so its chunks are doubled
LONG = 8 * CHUNK  # tokens: from here on chunks are doubled too, which halves the traffic of dW
BREAK_EVEN = 512  # tokens: below this, a fourth matmul costs less than that traffic
WORKSPACE = 128 * 2**20  # bytes: for recompute, and the least for a chunk, so that few classes spare the host
BLOCK = 2048  # classes: enough arithmetic in a block to hide the time of reading and writing dX
NARROWEST = 16  # classes: keeps a block's rows aligned
PARTIAL_SUMS = 8  # the most times that a 16-bit dW is rounded


class Problem(NamedTuple):
    """What a plan depends on. The defaults describe bfloat16 on an H100."""

    tokens: int
    hidden: int
    vocab: int
    logit_bytes: int = 2  # of one logit in the workspace
    partial_sums: int | None = PARTIAL_SUMS  # None if dW is float32 or wider, or not needed
    fast: bool = True  # the fast path keeps a sum and a shift for each tile
    on_cpu: bool = False  # the default pieces are then smaller, which costs a CPU no time

    @property
    def row_stride(self) -> int:
        """A row of logits, padded so that every row starts on a cache line."""
        return _round_up(self.vocab, 64)

    @property
    def tile_bytes(self) -> int:
        return costs(self).tile_bytes

    @property
    def token_bytes(self) -> int:
        return costs(self).token_bytes

    @property
    def fp32_dw_bytes(self) -> int:
        return costs(self).fp32_dw_bytes

    @property
    def narrowest_block_bytes(self) -> int:
        return costs(self).narrowest_block_bytes

    @property
    def least_chunk(self) -> int:
        return costs(self).least_chunk


class Costs(NamedTuple):
    tile_bytes: int
    token_bytes: int  # the scratch memory that precompute needs for each token of a chunk
    fp32_dw_bytes: int
    narrowest_block_bytes: int
    least_chunk: int  # the smallest that keeps a 16-bit dW within its partial sums


def costs(p: Problem) -> Costs:
    """The problem's properties, for code that is compiled: torch 2.10 cannot trace those of a NamedTuple."""
    tile_bytes = 2 * max(p.logit_bytes, 4) if p.fast else 0
    return Costs(
        tile_bytes,
        token_bytes=_round_up(p.vocab, 64) * p.logit_bytes + ceil_div(p.vocab, TILE) * tile_bytes,
        fp32_dw_bytes=4 * p.vocab * p.hidden,
        narrowest_block_bytes=p.tokens * NARROWEST * p.logit_bytes,
        least_chunk=1 if p.partial_sums is None else max(ceil_div(p.tokens, p.partial_sums), 1),
    )


class Plan(NamedTuple):
    schedule: str  # "precompute" or "recompute"
    step: int  # the tokens in a chunk, or the classes in a block
    scratch_bytes: int  # what `workspace_bytes` bounds
    fp32_dw: bool = False  # precompute sums dW in a float32 copy


def plan(problem: Problem, workspace_bytes: int | None = None, schedule: str = "auto") -> Plan:
    """The plan for a scalar loss, or for the given schedule. Raises ValueError if nothing fits."""
    if choose(problem, workspace_bytes, schedule) == "recompute":
        return _recompute(problem, workspace_bytes)
    most, fp32_dw = _largest_chunk(problem, workspace_bytes)
    # The same number of chunks, evened out, in whole tiles of 128 tokens where that fits.
    chunk = ceil_div(problem.tokens, max(ceil_div(problem.tokens, most), 1))
    if _round_up(chunk, 128) <= min(most, problem.tokens):
        chunk = _round_up(chunk, 128)
    return Plan("precompute", chunk, chunk * problem.token_bytes + fp32_dw * problem.fp32_dw_bytes, fp32_dw)


def choose(problem: Problem, workspace_bytes: int | None = None, schedule: str = "auto") -> str:
    """The schedule alone. Without a workspace it ignores the sizes, so compiled code can too."""
    if workspace_bytes is None:
        return "precompute" if schedule == "auto" else schedule
    _, token_bytes, fp32_dw_bytes, one_block, least_chunk = costs(problem)
    one_chunk = min(least_chunk * token_bytes, fp32_dw_bytes + token_bytes)
    least = {"auto": min(one_block, one_chunk), "recompute": one_block, "precompute": one_chunk}[schedule]
    if workspace_bytes < least:
        raise ValueError(f"workspace_bytes is {workspace_bytes}, but this call needs at least {least}")
    if schedule != "auto":
        return schedule
    efficient = _largest_chunk(problem, workspace_bytes)[0] >= max(min(problem.tokens, BREAK_EVEN), 1)
    precomputes = workspace_bytes >= one_chunk and (efficient or workspace_bytes < one_block)
    return "precompute" if precomputes else "recompute"


def statistics_step(problem: Problem, recompute: Plan) -> int:
    """The classes in a block of recompute's forward pass. The fast path, storing no logits, takes more."""
    if not problem.fast:
        return recompute.step
    return recompute.step * problem.logit_bytes // (2 * problem.tile_bytes) * TILE  # in half the room


def default_chunk(problem: Problem) -> int:
    """The tokens that a chunk aims for when no workspace is given."""
    if problem.on_cpu:
        return CHUNK // 8
    doubled = problem.vocab * problem.hidden < SMALL or problem.tokens >= LONG
    fills = WORKSPACE // (costs(problem).token_bytes + 4 * problem.hidden)  # with a float32 row of dX
    return max(CHUNK * (2 if doubled else 1), fills)


def _largest_chunk(problem: Problem, workspace_bytes: int | None) -> tuple[int, bool]:
    """The most tokens that a chunk may have, and whether dW then needs its float32 copy."""
    _, token_bytes, fp32_dw_bytes, _, least_chunk = costs(problem)
    if workspace_bytes is None:
        chunk = default_chunk(problem)
        if (least_chunk - chunk) * token_bytes > fp32_dw_bytes:
            return chunk, True
        return max(chunk, least_chunk), False
    fits = workspace_bytes // token_bytes
    if fits >= least_chunk:
        return fits, False
    return (workspace_bytes - fp32_dw_bytes) // token_bytes, True


def _recompute(problem: Problem, workspace_bytes: int | None) -> Plan:
    class_bytes = max(problem.tokens, 1) * problem.logit_bytes
    if workspace_bytes is not None:
        block = max(workspace_bytes // class_bytes, NARROWEST)
    else:
        block = BLOCK // 2 if problem.on_cpu else max(WORKSPACE // class_bytes, BLOCK)
    whole = _round_up(problem.vocab, NARROWEST)
    block = whole if block >= whole else block - block % (2 * TILE if block >= 2 * TILE else NARROWEST)
    return Plan("recompute", block, block * problem.tokens * problem.logit_bytes)


def _round_up(a: int, multiple: int) -> int:
    return ceil_div(a, multiple) * multiple
