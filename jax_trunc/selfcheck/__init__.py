"""The differential test of the library itself, behind `jax-trunc check`. It imports JAX."""
