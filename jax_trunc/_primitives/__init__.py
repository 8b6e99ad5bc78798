"""The JAX primitives. Each module holds all the rules of its own."""
