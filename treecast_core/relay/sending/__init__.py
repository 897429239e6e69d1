"""A parent's side: `upload` admits a child to an `outlet`, `loader` fills it, and `turns` empties it."""
