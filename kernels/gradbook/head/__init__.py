"""The fused head: two loops that know no loss, and the objectives that do the work on each piece."""
