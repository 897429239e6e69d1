"""The devices: who is there, what their links can do, and how that looks to the planner and the operator."""
