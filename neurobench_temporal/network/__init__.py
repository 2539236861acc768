"""A whole network, the plan for one of its steps, and the routes that carry a plan out."""
