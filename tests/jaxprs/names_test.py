"""The table of primitives' names holds only names that exist."""

import gc
import importlib

from absl.testing import absltest
from jax.extend.core import Primitive

from pallas_reduce._src.jaxprs import names

# They define primitives that `import jax` leaves out.
MODULES = (
    "jax.experimental.pallas",
    "jax.experimental.custom_partitioning",
    "jax._src.cudnn.fusion",
)


class NamesTest(absltest.TestCase):
    def test_each_name_is_that_of_a_primitive(self):
        for module in MODULES:
            importlib.import_module(module)
        gc.unfreeze()
        existing = {x.name for x in gc.get_objects() if issubclass(type(x), Primitive)}
        listed = frozenset().union(*(x for x in vars(names).values() if isinstance(x, frozenset)))
        self.assertIn("jit", listed)
        self.assertEmpty(listed - existing - names.RETIRED)
