"""Models and replies as named tensors. Only `tensors` can be imported without loading NumPy."""
