"""The executors that run a graph, and the policy that chooses among them."""
