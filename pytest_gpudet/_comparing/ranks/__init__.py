"""Compare distributed runs: join the ranks' graphs, pair their results, and check reductions."""
