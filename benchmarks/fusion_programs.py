"""The programs on which the model is compared with XLA's compilers: the examples, and other kinds of model.

Each is a function from a platform to an export. They have few layers, since a TPU compile takes minutes, but layers of
real width, so that memory and traffic are not all padding.
"""

import sys
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import lax
from jax.sharding import PartitionSpec as P

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "examples"))
import _common as common
import llama3
import moe
import pipeline
import resnet
import transformer

Export = Callable[[str], jax.export.Exported]
BF16, F32 = jnp.bfloat16, jnp.float32


def example(module: Any, *more: Any, **changes: Any) -> Export:
    return lambda platform: module.export(replace(module.Config(), platform=platform, **changes), *more)


def llama(platform: str) -> jax.export.Exported:
    llama3.SIZES["short"] = llama3.Size(width=2048, layers=4, heads=16, kv_heads=4, mlp=7168, vocab=32_768)
    return llama3.export(llama3.Config(size="short", scan=True, sequence=1024, batch=2, platform=platform))


def training(platform: str, loss: Any, shapes: Any, rules: Any, batch: Any, mesh: Any, optimiser: Any) -> Any:
    """A step on f32 weights of the given shapes, sharded by the rules."""
    optimiser = common.with_plain_state(optimiser)

    def init(_: jax.Array) -> Any:
        params = {name: jnp.zeros(shape, F32) for name, shape in shapes.items()}
        return {"params": params, "opt_state": optimiser.init(params)}

    def step(state: Any, data: Any) -> Any:
        value, grads = jax.value_and_grad(loss)(state["params"], data)
        return common.apply_gradients(optimiser, state, grads), value

    state = common.abstract_state(init, mesh, rules)
    return jax.export.export(common.jit_step(step, state, mesh), platforms=[platform])(state, batch)


def normalised(x: jax.Array) -> jax.Array:
    wide = x.astype(F32)
    return (wide * lax.rsqrt(jnp.mean(wide * wide, -1, keepdims=True) + 1e-6)).astype(x.dtype)


def decoder(platform: str) -> jax.export.Exported:
    """One token of serving: int8 weights, grouped-query attention over a donated cache, tensor parallel over four."""
    mesh = common.auto_mesh(tp=4)
    batch, context, width, heads, kv_heads, head, mlp = 16, 2048, 4096, 32, 8, 128, 14_336

    def dense(x: jax.Array, weights: Any) -> jax.Array:
        return x @ weights["values"].astype(BF16) * weights["scales"]

    def step(layers: Any, caches: Any, x: jax.Array, position: jax.Array) -> Any:
        updated = []
        for layer, cache in zip(layers, caches, strict=True):
            y = normalised(x)
            query = dense(y, layer["query"]).reshape(batch, heads, head)
            cache = {
                name: lax.dynamic_update_slice(
                    old, dense(y, layer[name]).reshape(batch, kv_heads, 1, head), (0, 0, position, 0)
                )
                for name, old in cache.items()
            }
            keys, values = (jnp.repeat(cache[name], heads // kv_heads, axis=1) for name in ("key", "value"))
            scores = jnp.einsum("bhd,bhtd->bht", query, keys).astype(F32) * head**-0.5
            weights = jax.nn.softmax(jnp.where(jnp.arange(context) <= position, scores, -1e30)).astype(BF16)
            x += dense(jnp.einsum("bht,bhtd->bhd", weights, values).reshape(batch, width), layer["out"])
            y = normalised(x)
            x += dense(jax.nn.silu(dense(y, layer["gate"])) * dense(y, layer["up"]), layer["down"])
            updated.append(cache)
        return updated, x

    def quantised(rows: int, columns: int, *axes: str | None) -> Any:
        return {
            "values": common.sharded((rows, columns), jnp.int8, mesh, *axes),
            "scales": common.sharded((columns,), BF16, mesh, axes[1]),
        }

    columns = {"query": width, "key": kv_heads * head, "value": kv_heads * head, "gate": mlp, "up": mlp}
    layer = {name: quantised(width, size, None, "tp") for name, size in columns.items()}
    layer |= {"out": quantised(width, width, "tp", None), "down": quantised(mlp, width, "tp", None)}
    cache = dict.fromkeys(("key", "value"), common.sharded((batch, kv_heads, context, head), BF16, mesh, None, "tp"))
    x, position = common.sharded((batch, width), BF16, mesh), common.sharded((), jnp.int32, mesh)
    shardings = jax.tree.map(lambda leaf: leaf.sharding, ([cache] * 2, x))
    jitted = jax.jit(step, donate_argnums=1, out_shardings=shardings)
    return jax.export.export(jitted, platforms=[platform])([layer] * 2, [cache] * 2, x, position)


def encoder(platform: str) -> jax.export.Exported:
    """A vision transformer of two unrolled layers with biases and GELU, in mixed precision, under FSDP."""
    mesh = common.auto_mesh(data=4)
    batch, patches, width, heads = 128, 256, 1024, 8
    layer = {"qkv": (width, 3 * width), "out": (width, width), "up": (width, 4 * width), "down": (4 * width, width)}
    shapes = {f"{index}/{name}/kernel": shape for index in range(2) for name, shape in layer.items()}
    shapes |= {"embed/kernel": (768, width), "head/kernel": (width, 1024)}
    shapes |= {name.replace("kernel", "bias"): shape[1:] for name, shape in shapes.items()}

    def loss(params: Any, data: Any) -> jax.Array:
        def dense(x: jax.Array, name: str) -> jax.Array:
            y = x @ params[f"{name}/kernel"].astype(BF16) + params[f"{name}/bias"].astype(BF16)
            return common.constrain(y, mesh, "data")

        x = dense(data["patches"], "embed")
        for index in range(2):
            qkv = dense(jax.nn.standardize(x), f"{index}/qkv").reshape(batch, patches, 3 * heads, -1)
            query, key, value = jnp.split(qkv, 3, axis=2)
            weights = jax.nn.softmax(jnp.einsum("bqhd,bkhd->bhqk", query, key).astype(F32)).astype(BF16)
            x += dense(jnp.einsum("bhqk,bkhd->bqhd", weights, value).reshape(x.shape), f"{index}/out")
            x += dense(jax.nn.gelu(dense(jax.nn.standardize(x), f"{index}/up")), f"{index}/down")
        logits = dense(x.mean(1), "head").astype(F32)
        return optax.softmax_cross_entropy_with_integer_labels(logits, data["labels"]).mean()

    data = {
        "patches": common.sharded((batch, patches, 768), BF16, mesh, "data"),
        "labels": common.sharded((batch,), jnp.int32, mesh, "data"),
    }
    return training(platform, loss, shapes, {"kernel": P("data", None)}, data, mesh, optax.adamw(1e-3))


def recommender(platform: str) -> jax.export.Exported:
    """Embedding tables, their pairwise products and an MLP, as in DLRM, on one device."""
    mesh = common.auto_mesh(data=1)
    batch, tables, rows, width = 8192, 16, 65_536, 128
    shapes = {"table": (tables * rows, width), "bottom": (256, width), "top": (17 * 17, 1024), "last": (1024, 1024)}

    def loss(params: Any, data: Any) -> jax.Array:
        dense = jax.nn.relu(data["dense"] @ params["bottom"])
        features = jnp.concatenate([dense[:, None], params["table"][data["ids"]]], axis=1)
        products = jnp.einsum("bid,bjd->bij", features, features).reshape(batch, -1)
        logits = jax.nn.relu(jax.nn.relu(products @ params["top"]) @ params["last"]).mean(-1)
        return optax.sigmoid_binary_cross_entropy(logits, data["clicks"]).mean()

    data = {
        "dense": common.sharded((batch, 256), F32, mesh),
        "ids": common.sharded((batch, tables), jnp.int32, mesh),
        "clicks": common.sharded((batch,), F32, mesh),
    }
    return training(platform, loss, shapes, {}, data, mesh, optax.adagrad(0.01))


def recurrent(platform: str) -> jax.export.Exported:
    """An LSTM scanned over time, data parallel."""
    mesh = common.auto_mesh(data=4)
    steps, batch, width = 64, 1024, 1024

    def loss(params: Any, xs: jax.Array) -> jax.Array:
        def cell(state: Any, x: jax.Array) -> Any:
            hidden, memory = state
            gates = x @ params["input"] + hidden @ params["hidden"] + params["bias"]
            keep, forget, show, new = jnp.split(gates, 4, axis=-1)
            memory = jax.nn.sigmoid(forget) * memory + jax.nn.sigmoid(keep) * jnp.tanh(new)
            hidden = jax.nn.sigmoid(show) * jnp.tanh(memory)
            return (hidden, memory), hidden

        zeros = common.constrain(jnp.zeros((batch, width)), mesh, "data")
        return jnp.mean((lax.scan(cell, (zeros, zeros), xs)[1] - xs) ** 2)

    shapes = {"input": (width, 4 * width), "hidden": (width, 4 * width), "bias": (4 * width,)}
    xs = common.sharded((steps, batch, width), F32, mesh, None, "data")
    return training(platform, loss, shapes, {}, xs, mesh, optax.adam(1e-3))


def mixer(platform: str) -> jax.export.Exported:
    """An MLP-Mixer of eight scanned and recomputed layers, under FSDP and tensor parallelism."""
    mesh = common.auto_mesh(fsdp=2, tp=2)
    batch, patches, width = 64, 256, 1024
    shapes = {"mix_up": (8, patches, 512), "mix_down": (8, 512, patches)}
    shapes |= {"up": (8, width, 4 * width), "down": (8, 4 * width, width)}

    @jax.checkpoint
    def layer(x: jax.Array, weights: Any) -> Any:
        weights = jax.tree.map(lambda w: w.astype(BF16), weights)
        mixed = jax.nn.gelu(normalised(x).swapaxes(1, 2) @ weights["mix_up"]) @ weights["mix_down"]
        x += mixed.swapaxes(1, 2)
        hidden = common.constrain(jax.nn.gelu(normalised(x) @ weights["up"]), mesh, "fsdp", None, "tp")
        return common.constrain(x + hidden @ weights["down"], mesh, "fsdp"), None

    def loss(params: Any, x: jax.Array) -> jax.Array:
        return jnp.mean(lax.scan(layer, x, params)[0].astype(F32) ** 2)

    x = common.sharded((batch, patches, width), BF16, mesh, "fsdp")
    rules = {"up": P("fsdp", "tp"), "down": P("tp", "fsdp")}
    return training(platform, loss, shapes, rules, x, mesh, optax.adamw(1e-3))


def prefill(platform: str) -> jax.export.Exported:
    """A prompt through four scanned layers of a decoder with rotary positions, which leave their keys and values."""
    batch, length, width, heads, mlp = 2, 2048, 2048, 16, 8192

    def rotated(x: jax.Array) -> jax.Array:
        angles = jnp.arange(length)[:, None, None] * 10_000.0 ** -jnp.linspace(0, 1, x.shape[-1] // 2)
        first, second = jnp.split(x.astype(F32), 2, axis=-1)
        cos, sin = jnp.cos(angles), jnp.sin(angles)
        return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], -1).astype(BF16)

    def layer(x: jax.Array, weights: Any) -> Any:
        y = normalised(x)
        query, key, value = ((y @ weights[name]).reshape(batch, length, heads, -1) for name in "qkv")
        key = rotated(key)
        x += jax.nn.dot_product_attention(rotated(query), key, value, is_causal=True).reshape(x.shape) @ weights["o"]
        y = normalised(x)
        return x + (jax.nn.silu(y @ weights["gate"]) * (y @ weights["up"])) @ weights["down"], (key, value)

    shapes = dict.fromkeys("qkvo", (width, width)) | {"gate": (width, mlp), "up": (width, mlp), "down": (mlp, width)}
    weights = {name: jax.ShapeDtypeStruct((4, *shape), BF16) for name, shape in shapes.items()}
    step = jax.jit(lambda weights, x: lax.scan(layer, x, weights))
    return jax.export.export(step, platforms=[platform])(weights, jax.ShapeDtypeStruct((batch, length, width), BF16))


def adapters(platform: str) -> jax.export.Exported:
    """Low-rank adapters on six frozen, scanned and gated layers, data parallel."""
    mesh = common.auto_mesh(data=4)
    layers, tokens, width, mlp, rank = 6, 16_384, 2048, 5632, 16
    sides = {"gate": (width, mlp), "up": (width, mlp), "down": (mlp, width)}
    shapes = {f"{name}_in": (layers, rows, rank) for name, (rows, _) in sides.items()}
    shapes |= {f"{name}_out": (layers, rank, columns) for name, (_, columns) in sides.items()}

    def layer(x: jax.Array, weights: Any) -> Any:
        def dense(x: jax.Array, name: str) -> jax.Array:
            return x @ weights[name] + x @ weights[f"{name}_in"].astype(BF16) @ weights[f"{name}_out"].astype(BF16)

        y = normalised(x)
        return x + dense(jax.nn.silu(dense(y, "gate")) * dense(y, "up"), "down"), None

    def loss(params: Any, data: Any) -> jax.Array:
        return jnp.mean(lax.scan(jax.checkpoint(layer), data["x"], params | data["frozen"])[0].astype(F32) ** 2)

    frozen = {name: common.sharded((layers, *shape), BF16, mesh) for name, shape in sides.items()}
    data = {"x": common.sharded((tokens, width), BF16, mesh, "data"), "frozen": frozen}
    return training(platform, loss, shapes, {}, data, mesh, optax.adamw(1e-3))


def towers(platform: str) -> jax.export.Exported:
    """Two MLPs in f32 under a contrastive loss over the whole batch, data parallel."""
    mesh = common.auto_mesh(data=4)
    batch, layers = 16_384, ((1024, 4096), (4096, 2048), (2048, 512))
    shapes = {f"{side}/{index}": shape for side in ("left", "right") for index, shape in enumerate(layers)}

    def loss(params: Any, data: Any) -> jax.Array:
        def embedded(side: str) -> jax.Array:
            hidden = jax.nn.gelu(jax.nn.gelu(data[side] @ params[f"{side}/0"]) @ params[f"{side}/1"])
            return normalised(hidden @ params[f"{side}/2"])

        scores = common.constrain(embedded("left") @ embedded("right").T, mesh, "data")
        return optax.softmax_cross_entropy_with_integer_labels(scores, jnp.arange(batch)).mean()

    data = dict.fromkeys(("left", "right"), common.sharded((batch, 1024), F32, mesh, "data"))
    return training(platform, loss, shapes, {}, data, mesh, optax.adam(1e-3))


# The rules of the model were written with these programs' compiled forms in view.
STUDIED: dict[str, Export] = {
    "decoder": decoder,
    "encoder": encoder,
    "llama3": llama,
    "recurrent": recurrent,
    "recommender": recommender,
    "transformer": example(transformer, 16, vocab=8192, sequence=512, width=1024, heads=8, mlp=4096, fsdp=2),
    "resnet": example(resnet, blocks=(1, 1), width=64, image_size=224, classes=1000, batch=64, dtype="bfloat16"),
    "moe": example(moe, vocab=8192, tokens=4096, width=1024, mlp=4096, layers=1, experts=8, devices=4),
    "pipeline": example(pipeline, width=1024, mlp=4096, microbatch_size=1024, replicas=1),
    "mixer": mixer,
    "prefill": prefill,
}
# These were not: their figures are blind.
HELD_OUT: dict[str, Export] = {"adapters": adapters, "towers": towers}
