"""The runs whose states release 0.1.0 stored here. Run with that release on the path, this file writes them again."""

import pickle
import shutil
import tempfile
from pathlib import Path

import jax
import jax.numpy as jnp
import orbax.checkpoint as ocp
from flax import serialization

import optgen.optax

HERE = Path(__file__).parent
# Each with its params' dtype, and the steps before it was saved. After none, first values are still to come.
RUNS = {
    "narrow": (lambda: optgen.optax.adamw(0.1, state_dtype="int8", max_grad_norm=1.0, ema_decay=0.5), "bfloat16", 2),
    "unstarted": (lambda: optgen.optax.adagrad(0.1, ema_decay=0.5), "float32", 0),
    "model_level": (lambda: optgen.optax.prodigy(estim_lr0=0.1, skip_nonfinite=True), "float32", 2),
}


def start(name):
    make, dtype, _ = RUNS[name]
    tx, params = make(), {"kernel": jnp.linspace(-1, 1, 64, dtype=dtype).reshape(2, 32), "bias": jnp.zeros(2, dtype)}
    return tx, (params, tx.init(params))


def train(tx, held, steps):
    for _ in range(steps):
        params, state = held
        updates, state = tx.update(jax.tree.map(lambda x: 1 - x / 2, params), state, params)
        held = jax.tree.map(jnp.add, params, updates), state
    return held


if __name__ == "__main__":
    saved, results = {}, {}
    for name, (_, _, steps) in RUNS.items():
        tx, held = start(name)
        saved[name] = train(tx, held, steps)
        params, state = train(tx, saved[name], 2)
        results[name] = params, tx.eval_params(state, params)
    (HERE / "states.pickle").write_bytes(pickle.dumps(jax.device_get(saved)))
    (HERE / "states.msgpack").write_bytes(serialization.to_bytes(saved))
    (HERE / "results.msgpack").write_bytes(serialization.to_bytes(results))
    with tempfile.TemporaryDirectory() as folder:
        with ocp.StandardCheckpointer() as checkpointer:
            checkpointer.save(Path(folder) / "states", saved)
        (Path(folder) / "states" / "commit_success.txt").write_text("")  # it names the temporary folder
        shutil.make_archive(str(HERE / "states.orbax"), "zip", Path(folder) / "states")
