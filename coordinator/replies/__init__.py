"""The way up at the root: who has replied, which groups to form, and what their sums come to."""
