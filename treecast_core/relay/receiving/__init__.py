"""A child's side: `download` takes chunks from a `feed` for each of its `parents`, through the `decoder`."""
