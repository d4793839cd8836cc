"""TensorFlow models, for tf2onnx."""

import functools

import keras
import numpy as np
import tensorflow as tf
import tf2onnx
import tf_keras

BLOCKS, HEADS, HEAD, WIDTH, INNER = 2, 3, 8, 24, 40


def erf_gelu(x):
    """As TensorFlow used to spell it. Version 2.21 uses Erfc, which tf2onnx cannot convert."""
    return 0.5 * x * (1.0 + tf.math.erf(x / 2**0.5))


def keras_encoder(library, gelu):
    layers = library.layers
    inputs = x, mask = library.Input((None, WIDTH)), library.Input((1, None), dtype="bool")
    for _ in range(BLOCKS):
        attended = layers.MultiHeadAttention(HEADS, HEAD)(x, x, attention_mask=mask)
        x = layers.LayerNormalization(epsilon=1e-6)(x + attended)
        x = layers.LayerNormalization()(x + layers.Dense(WIDTH)(layers.Dense(INNER, gelu)(x)))
    model, rng = library.Model(list(inputs), x), np.random.default_rng(0)
    for weight in model.weights:
        weight.assign(np.float32(rng.normal("gamma" in weight.name, 0.2, weight.shape)))
    return lambda x, mask: model([x, mask[:, None] > 0])


def keras_decoder():
    tf_keras.utils.set_random_seed(0)
    attention = functools.partial(tf_keras.layers.MultiHeadAttention, HEADS, HEAD)
    x, memory = (tf_keras.Input((None, WIDTH)) for _ in range(2))
    own = x + attention()(x, x, use_causal_mask=True)
    model = tf_keras.Model([x, memory], own + attention()(own, memory))
    return lambda *inputs: model(list(inputs))


def bert(x, mask):
    """As Google's BERT spells it: products on rows of two axes, and a mask of -10000."""
    rng, batch, length = np.random.default_rng(0), tf.shape(x)[0], tf.shape(x)[1]

    def weight(*shape, mean=0.0):
        return np.float32(rng.normal(mean, 0.2, shape))

    def dense(rows, width):
        return tf.nn.bias_add(tf.matmul(rows, weight(rows.shape[1], width)), weight(width))

    def heads(rows):
        return tf.transpose(tf.reshape(rows, [batch, length, HEADS, HEAD]), [0, 2, 1, 3])

    def norm(rows):
        moments = tf.nn.moments(rows, [1], keepdims=True)
        return tf.nn.batch_normalization(
            rows, *moments, weight(WIDTH), weight(WIDTH, mean=1), 1e-12
        )

    def gelu(rows):
        return rows * (
            0.5 * (1.0 + tf.tanh(np.sqrt(2 / np.pi) * (rows + 0.044715 * tf.pow(rows, 3))))
        )

    visible = tf.ones([batch, length, 1]) * tf.cast(
        tf.reshape(mask, [batch, 1, length]), tf.float32
    )
    rows = tf.reshape(x, [-1, WIDTH])
    for _ in range(BLOCKS):
        q, k, v = (heads(dense(rows, WIDTH)) for _ in range(3))
        scores = tf.matmul(q, k, transpose_b=True) * HEAD**-0.5
        scores += (1.0 - tf.expand_dims(visible, 1)) * -10000.0
        context = tf.transpose(tf.matmul(tf.nn.softmax(scores), v), [0, 2, 1, 3])
        rows = norm(dense(tf.reshape(context, [batch * length, WIDTH]), WIDTH) + rows)
        rows = norm(dense(gelu(dense(rows, INNER)), WIDTH) + rows)
    return tf.reshape(rows, [batch, length, WIDTH])


MASK = tf.TensorSpec((None, None), tf.int64, name="attention_mask")
MEMORY = tf.TensorSpec((None, None, WIDTH), name="encoder_states")


def export(build, opset, second=MASK):
    forward = build()
    x = tf.TensorSpec((None, None, WIDTH), name="x")
    function = tf.function(lambda x, other: {"y": forward(x, other)})
    return tf2onnx.convert.from_function(function, [x, second], opset=opset)[0]


RECIPES = {
    "tf2onnx_keras2": (lambda: keras_encoder(tf_keras, erf_gelu), 15),
    "tf2onnx_keras3": (lambda: keras_encoder(keras, lambda x: keras.activations.gelu(x, True)), 17),
    "tf2onnx_decoder": (keras_decoder, 17, MEMORY),
    "tf2onnx_bert": (lambda: bert, 13),
}
EXPORTS = {name: functools.partial(export, *recipe) for name, recipe in RECIPES.items()}
