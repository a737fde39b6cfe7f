"""The examples, the README's and the docs' code, and a rehearsal of what `make gpu` runs."""

import doctest
import json
import pathlib
import tempfile

import jax
import jax.numpy as jnp
from absl.testing import parameterized
from safetensors.numpy import save_file

from examples import llama, smollm, split_attention
from tests import api_reference
from tests.helpers import BACKENDS, ROOT, normal, on, python, require_toolchain
from tests.ptx import offline

PAGES = [
    path
    for path in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))
    if ">>>" in path.read_text()
]
CONFIG = dict(model_type="llama", num_hidden_layers=1, num_attention_heads=4, num_key_value_heads=2)
CONFIG |= dict(hidden_size=32, rms_norm_eps=1e-5, rope_theta=1e4)
LAYER = {
    "input_layernorm": (32,),
    "post_attention_layernorm": (32,),
    "self_attn.q_proj": (32, 32),
    "self_attn.k_proj": (16, 32),
    "self_attn.v_proj": (16, 32),
    "self_attn.o_proj": (32, 32),
    "mlp.gate_proj": (48, 32),
    "mlp.up_proj": (48, 32),
    "mlp.down_proj": (32, 48),
}


class ExampleTest(parameterized.TestCase):
    def setUp(self):
        self.folder = pathlib.Path(self.enter_context(tempfile.TemporaryDirectory()))

    def tiny_llama(self):
        shapes = {"embed_tokens": (100, 32), "norm": (32,)} | {
            f"layers.0.{k}": v for k, v in LAYER.items()
        }
        weights = {
            f"model.{k}.weight": normal(i, *s) / 4 + (len(s) == 1)
            for i, (k, s) in enumerate(shapes.items())
        }
        save_file(weights, self.folder / "model.safetensors")
        (self.folder / "config.json").write_text(json.dumps(CONFIG))
        return llama.load(self.folder)

    @parameterized.parameters(PAGES)
    def test_code_in_the_docs(self, path):
        # A closing fence would be read as expected output.
        examples = doctest.DocTestParser().get_doctest(
            path.read_text().replace("```", ""), {}, path.name, None, 0
        )
        if path.name == "api.md":
            self.assertEqual(path.read_text(), api_reference.text(), "run `make docs`")
        else:
            self.assertEqual(
                doctest.DocTestRunner(optionflags=doctest.ELLIPSIS).run(examples).failed, 0
            )

    def test_demo(self):
        self.assertRegex(python("-m", "examples.demo"), r"(?s)worst.*layer_norm_bwd.*llvm.*H100")

    @parameterized.parameters(BACKENDS)
    def test_split_attention(self, backend):
        with on(backend):
            split_attention.main()

    def test_the_language_model_agrees_with_plain_jax_and_learns(self):
        (model, parameters), tokens = self.tiny_llama(), jnp.arange(20) * 7 % 100
        smollm.compare(model, parameters, tokens, tokens[:4], 6)
        self.assertEqual(
            {k: len(v) for k, v in smollm.generate(model, parameters, tokens[:4], 3).items()},
            {"bfloat16": 3, "int8": 3},
        )
        losses = smollm.fine_tune(model, parameters, tokens, 3)
        self.assertLess(losses[-1], losses[0])

    def test_its_training_step_compiles_for_an_h100(self):
        require_toolchain()
        model, parameters = self.tiny_llama()
        text = offline.compile_for(
            model.train, parameters, jax.ShapeDtypeStruct((65,), "int32")
        ).as_text()
        # Three norms, the softmax and the loss, each way.
        self.assertEqual(text.count('custom_call_target="mosaic_gpu_v2"'), 10)

    def test_rehearsal_of_the_timed_benchmark(self):
        only = r"^(layer_norm|gemv_int4).*4096\]$|softmax.*axis"
        python(
            "-m",
            "benchmarks",
            "--gpu-cases",
            2**17,
            "--seconds",
            0,
            "--only",
            only,
            "--out",
            self.folder,
        )
        report = json.loads((self.folder / "timed.json").read_text())
        self.assertLen(report["rows"], 7)
        self.assertContainsSubset({"ours", "xla", "copy"}, report["rows"][0]["seconds"])
        self.assertGreater((self.folder / "timed.png").stat().st_size, 5000)

    def test_rehearsal_of_the_hardware_tests(self):
        require_toolchain()
        output = python(
            "-m",
            "tests.hardware",
            "--rehearse",
            "--only",
            r"layer_norm.*1031",
            "--out",
            self.folder,
        )
        self.assertRegex(output, r"float64: passed\nemulator: passed\ntriton: passed\n")
