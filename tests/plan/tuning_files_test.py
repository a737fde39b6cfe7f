"""The files that hold tuned plans: old ones apply, and bad ones are named and left alone."""

import json
import os
import subprocess
import sys
import warnings

from absl.testing import parameterized

import pallas_reduce as pr
from pallas_reduce._src.backends import mosaic
from pallas_reduce._src.plan import tuning_files
from tests.helpers import ROOT
from tests.tuning.fixtures import NARROW, SAMPLE, WithAFile, X

_SAVE_MANY = """
import pathlib, sys
from pallas_reduce._src.backends.catalog import OPTIONS
from pallas_reduce._src.plan import tuning_files
print(flush=True), input()
for length in range(60):
    key = tuning_files.Key(sys.argv[2], "program", "float32", length, "rows")
    assert tuning_files.save(pathlib.Path(sys.argv[1]), key, "name", {"backend": "xla"}, OPTIONS)
"""


class FileTest(WithAFile):
    def setUp(self):
        super().setUp()
        if mosaic.unavailable():
            self.skipTest("the sample has a Mosaic plan")

    @parameterized.parameters(
        ("utf-8", "\n", 1), ("utf-8-sig", "\r\n", "\t"), ("utf-16", "\r\n", 4), ("utf-8", "", None)
    )
    def test_version_1_loads_however_it_was_saved(self, encoding, newline, indent):
        text = json.dumps(json.loads(SAMPLE.read_text()), indent=indent, sort_keys=True)
        self.path.write_bytes(text.replace("\n", newline).encode(encoding))
        with warnings.catch_warnings(action="error"):
            record = self.sample_plan()
        self.assertEqual(
            (record.reason, record.plan.kernels[0].threads), (f"tuned, from {self.path}", 256)
        )

    @parameterized.parameters(
        ("not valid JSON", '"entries"', "entries"),
        ("version 2", '"version": 1', '"version": 2'),
        ("no version", '"version": 1', '"version": "1"'),
        ("larger than 16 MB", "{", "PADDING{"),
        ("no int 'length'", '"length": 4096', '"length": null'),
        ("invalid threads 300", '"threads": 256', '"threads": 300'),
        ("invalid colour", '"threads"', '"colour"'),
        ("softmax is invalid: the vector", '"threads": 256', '"vector": 32'),
    )
    def test_a_bad_file_is_named_and_left_alone(self, cause, old, new):
        content = SAMPLE.read_text().replace(old, new, 1).replace("PADDING", " " * 16_000_001)
        self.path.write_text(content)
        with self.assertWarnsRegex(RuntimeWarning, f"{self.path}.*{cause}"):
            self.assertEqual(self.sample_plan().reason, "the default for h100")
        if "softmax" not in cause:
            with self.every_challenger_wins(), self.assertWarnsRegex(RuntimeWarning, "not saved"):
                pr.tune(pr.center, X[:2], candidates=[NARROW], progress=False)
        self.assertEqual(self.path.read_text(), content)

    def test_an_unknown_back_end_costs_only_its_own_entry(self):
        content = json.loads(SAMPLE.read_text())
        unknown = content["entries"][0] | {"length": 7, "plan": {"backend": "metal", "simd": 2}}
        content["entries"].insert(0, unknown)
        self.path.write_text(json.dumps(content))
        with self.assertWarnsRegex(RuntimeWarning, "unknown back end 'metal'.*entry is skipped"):
            self.assertEqual(self.sample_plan().reason, f"tuned, from {self.path}")
        with self.every_challenger_wins():
            pr.tune(pr.center, X[:2], candidates=[NARROW], progress=False)
        *old, new = json.loads(self.path.read_text())["entries"]
        self.assertEqual((old, new["plan"]), (content["entries"], NARROW))

    def test_an_unknown_home_folder_only_warns(self):
        os.environ[tuning_files.VARIABLE] = "~nobody_here/tuning.json"
        with self.assertWarnsRegex(RuntimeWarning, "~nobody_here.*not known"):
            self.assertEqual(self.sample_plan().reason, "the default for h100")
        with self.every_challenger_wins(), self.assertWarnsRegex(RuntimeWarning, "not saved"):
            pr.tune(pr.center, X[:2], candidates=[NARROW], progress=False)
        self.assertFalse(os.path.exists("~nobody_here"))

    def test_two_processes_lose_nothing(self):
        self.path.write_text(SAMPLE.read_text())
        pipes = dict(stdin=subprocess.PIPE, stdout=subprocess.PIPE, cwd=ROOT)
        writers = [
            subprocess.Popen([sys.executable, "-c", _SAVE_MANY, self.path, name], **pipes)
            for name in "ab"
        ]
        for writer in writers:
            writer.stdout.readline()
        for writer in writers:  # Both are ready, so they now write at once.
            writer.stdin.write(b"\n")
            writer.stdin.close()
        self.assertEqual([writer.wait(120) for writer in writers], [0, 0])
        self.assertLen(json.loads(self.path.read_text())["entries"], 122)
