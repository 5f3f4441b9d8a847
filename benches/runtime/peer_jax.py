"""The elementwise workloads, compiled whole by JAX."""

import sys

import inputs
import jax
import jax.numpy as jnp
from inputs import Pass


def fma(side: int) -> Pass:
    @jax.jit
    def chain(a: jax.Array, b: jax.Array, c: jax.Array) -> jax.Array:
        for _ in range(100):
            a = a * b + c
        return a

    fields = [jnp.asarray(inputs.values(seed, (side,) * 3, 1)) for seed in (1, 2, 3)]
    return lambda: chain(*fields).block_until_ready()


def tanh(side: int) -> Pass:
    @jax.jit
    def chain(a: jax.Array) -> jax.Array:
        for _ in range(100):
            a = jnp.tanh(a)
        return a

    start = jnp.asarray(inputs.values(1, (side,) * 3, 2))
    return lambda: chain(start).block_until_ready()


if __name__ == "__main__":
    name, side = sys.argv[1].split("-")
    inputs.serve({"fma": fma, "tanh": tanh}[name](int(side)))
