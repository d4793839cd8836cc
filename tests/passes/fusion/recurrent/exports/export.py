"""Write the small untrained exports beside this file.

    python export.py torch    # needs torch and onnxscript
    python export.py keras    # needs tensorflow, tf_keras and tf2onnx

Every model reads `x` of shape [batch, 4, 3].
"""

import sys
from pathlib import Path

import onnx

FOLDER = Path(__file__).parent
STEPS, FEATURES, WIDTH, HIDDEN = 4, 3, 6, 5


def export_torch():
    import torch

    class Layer(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.embed = torch.nn.Linear(FEATURES, WIDTH)
            self.lstm = torch.nn.LSTM(WIDTH, HIDDEN, batch_first=True, bidirectional=True)

        def forward(self, x):
            return self.lstm(self.embed(x))[0]

    class Cell(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.embed = torch.nn.Linear(FEATURES, WIDTH)
            self.cell = torch.nn.LSTMCell(WIDTH, HIDDEN)

        def forward(self, x):
            rows, state, outputs = self.embed(x), None, []
            for step in range(STEPS):
                state = self.cell(rows[:, step], state)
                outputs.append(state[0])
            return torch.stack(outputs, 1)

    class ScriptedLoop(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.hidden = HIDDEN
            self.from_x = torch.nn.Linear(FEATURES, 4 * HIDDEN)
            self.from_h = torch.nn.Linear(HIDDEN, 4 * HIDDEN)

        def forward(self, x):
            h, c = torch.zeros(x.size(0), self.hidden), torch.zeros(x.size(0), self.hidden)
            for step in range(x.size(1)):
                i, f, g, o = (self.from_x(x[:, step]) + self.from_h(h)).split(self.hidden, 1)
                c = torch.sigmoid(f) * c + torch.sigmoid(i) * torch.tanh(g)
                h = torch.sigmoid(o) * torch.tanh(c)
            return h

    def export(name, module, **options):
        path, x = FOLDER / f"{name}.onnx", torch.randn(2, STEPS, FEATURES)
        torch.onnx.export(module.eval(), (x,), path, input_names=["x"], **options)
        save(onnx.load(path), name)

    torch.manual_seed(0)
    script = {"dynamo": False, "dynamic_axes": {"x": {0: "batch"}}}
    dynamo = {"dynamo": True, "dynamic_shapes": [{0: "batch"}], "external_data": False}
    for name, module in [("lstm", Layer()), ("lstm_cell", Cell())]:
        export(f"torchscript_{name}", module, **script)
        export(f"dynamo_{name}", module, **dynamo)
    export("torchscript_loop", torch.jit.script(ScriptedLoop()), **script)


def export_keras():
    import keras
    import tensorflow as tf
    import tf2onnx
    import tf_keras

    class CustomCell(tf_keras.layers.Layer):
        """tf2onnx does not recognise this spelling, and leaves it in a loop."""

        state_size = (HIDDEN, HIDDEN)

        def build(self, shape):
            self.kernel = self.add_weight("kernel", (shape[-1] + HIDDEN, 4 * HIDDEN))

        def call(self, x, states):
            g, o, f, i = tf.split(tf.concat([states[0], x], 1) @ self.kernel, 4, 1)
            c = tf.sigmoid(f + 1.0) * states[1] + tf.sigmoid(i) * tf.tanh(g)
            h = tf.sigmoid(o) * tf.tanh(c)
            return h, [h, c]

    def export(name, library, custom=False, **options):
        library.utils.set_random_seed(0)
        dense = library.layers.Dense(WIDTH, bias_initializer="random_normal")
        lstm = library.layers.LSTM(HIDDEN, return_sequences=True, **options)
        if custom:
            lstm = library.layers.RNN(CustomCell(), return_sequences=True)
        model = library.Sequential([library.Input((STEPS, FEATURES)), dense, lstm])
        signature = [tf.TensorSpec((None, STEPS, FEATURES), name="x")]
        function = tf.function(lambda x: model(x))
        save(tf2onnx.convert.from_function(function, signature, opset=15)[0], name)

    export("keras2_lstm", tf_keras)
    export("keras2_custom_cell", tf_keras, custom=True)
    export("keras3_lstm", keras)
    export("keras3_unrolled", keras, unroll=True)


def save(model, name):
    strip(model.graph)
    onnx.save(model, FOLDER / f"{name}.onnx")


def strip(graph):
    """Exporters record stack traces, with local paths."""
    for item in (graph, *graph.node, *graph.input, *graph.output, *graph.value_info):
        item.ClearField("doc_string")
        item.ClearField("metadata_props")
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.HasField("g"):
                strip(attribute.g)


if __name__ == "__main__":
    {"torch": export_torch, "keras": export_keras}[sys.argv[1]]()
