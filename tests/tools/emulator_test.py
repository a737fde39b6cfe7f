"""The emulator catches each fault that it is there for, and passes the same kernel without it."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import parameterized
from jax import lax
from jax.experimental import pallas as pl

from tests.helpers import assert_close, normal, require_toolchain
from tools.ptx import emulator, harness, offline
from tools.ptx.memory import Buffer, Fault
from tools.ptx.parser import Unsupported

# Two blocks of 64 threads. %rd1 and %rd2 are this thread's input and output word, %r1 is its
# number, %r2 its word of shared memory, and %r3 that of a thread in the other warp.
_FRAME = """
.visible .entry k(.param .u64 k_param_0, .param .u64 k_param_1) {
  .reg .pred %p<4>; .reg .b32 %r<12>; .reg .b64 %rd<6>;
  ld.param.b64 %rd4, [k_param_0]; ld.param.b64 %rd5, [k_param_1];
  mov.u32 %r1, %tid.x; mov.u32 %r10, %ctaid.x; mad.lo.s32 %r11, %r10, 64, %r1;
  mad.wide.u32 %rd1, %r11, 4, %rd4; mad.wide.u32 %rd2, %r11, 4, %rd5;
  shl.b32 %r2, %r1, 2; xor.b32 %r3, %r2, 128; xor.b32 %r10, %r10, 1; setp.lt.u32 %p1, %r1, 32;
  ld.global.b32 %r4, [%rd1];
  BODY
  ret;
}
"""
STORE = "st.global.b32 [%rd2], %r4;"
WRITE, READ, SYNC = "st.shared.b32 [%r2], %r4;", "ld.shared.b32 %r4, [%r3];", "bar.sync 0;"
MEET = "barrier.cluster.arrive.release.aligned; barrier.cluster.wait.acquire.aligned;"
READ_PEER = "mapa.shared::cluster.u32 %r5, %r2, %r10; ld.shared::cluster.b32 %r4, [%r5];"
COPY = "cp.async.ca.shared.global [%r2], [%rd1], 4; cp.async.commit_group;"
OWN = "ld.shared.b32 %r4, [%r2];"
WIDE = "ld.global.v4.b32 {%r5, %r6, %r7, %r8}, [%rd4+OFFSET];"
STRIDED = (
    "mad.wide.u32 %rd3, %r1, STEP, %rd4; setp.lt.u32 %p2, %r1, 51; @%p2 ld.global.u16 %r5, [%rd3];"
)

# Each block's thread 0 sends its word to the other's. The mbarrier is at byte 128.
INIT = "setp.eq.u32 %p2, %r1, 0; mov.u32 %r6, 128; @%p2 mbarrier.init.shared::cta.b64 [%r6], 1;"
FENCE = "fence.mbarrier_init.release.cluster;"
RELAXED = MEET.replace("release", "relaxed")
EXPECT = "@%p2 mbarrier.arrive.expect_tx.shared::cta.b64 _, [%r6], 4;"
SEND = """mapa.shared::cluster.u32 %r5, %r2, %r10; mapa.shared::cluster.u32 %r7, %r6, %r10;
@%p2 st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.b32 [%r5], %r4, [%r7];"""
WAIT = "mbarrier.try_wait.parity.shared::cta.b64 %p3, [%r6], 0;"
TAKE = "@%p2 " + OWN
EXCHANGE = INIT + FENCE + RELAXED + EXPECT + SEND + WAIT + TAKE


def planted(message, old, new):
    assert old in EXCHANGE
    return message, EXCHANGE.replace(old, new), EXCHANGE


# name: (the message, the faulty body, the mended one)
FAULTS = {
    "read after write": ("race: read", WRITE + READ, WRITE + SYNC + READ),
    "write after read": (
        "race: write",
        WRITE + SYNC + READ + WRITE,
        WRITE + SYNC + READ + SYNC + WRITE,
    ),
    "write after many reads": (
        "race: write",
        WRITE + SYNC + READ + OWN + WRITE,
        WRITE + SYNC + READ + OWN + SYNC + WRITE,
    ),
    "barrier of one warp": (
        "race: read",
        WRITE + "selp.b32 %r5, 1, 2, %p1; bar.sync %r5, 32;" + READ,
        WRITE + "bar.sync 1, 64;" + READ,
    ),
    "lanes of one warp": (
        "race: read",
        WRITE + "xor.b32 %r3, %r2, 4;" + READ,
        WRITE + "xor.b32 %r3, %r2, 4; bar.warp.sync -1;" + READ,
    ),
    "two shared writers": ("two writers", "and.b32 %r2, %r2, 127;" + WRITE, WRITE),
    "two global writers": ("two writers", STORE, ""),
    "unwritten result": ("never written", "@%p1 ret;", ""),
    "unwritten shared": ("nobody has written", "@%p1 " + WRITE + SYNC + READ, WRITE + SYNC + READ),
    "store to an input": ("store to an input", "st.global.b32 [%rd1], %r4;", ""),
    "past the end": ("out of bounds", WIDE.replace("OFFSET", "512"), WIDE.replace("OFFSET", "496")),
    "past shared": ("out of bounds", "st.shared.b32 [%r2+4], %r4;", WRITE),
    "misaligned": ("misaligned", WIDE.replace("OFFSET", "4"), WIDE.replace("OFFSET", "16")),
    # Mosaic 0.11.2 steps over vectors of five 16-bit values as if they had eight.
    "padded vector": (
        "out of bounds",
        STRIDED.replace("STEP", "16"),
        STRIDED.replace("STEP", "10"),
    ),
    "deadlock": ("deadlock", "@%p1 bar.sync 0;", SYNC),
    "partial shuffle": (
        "part of a warp",
        "setp.lt.u32 %p2, %r1, 5; @%p2 shfl.sync.bfly.b32 %r5, %r4, 1, 31, -1;",
        "@%p1 shfl.sync.bfly.b32 %r5, %r4, 1, 31, -1;",
    ),
    "lanes that leave before a shuffle": (
        "part of a warp",
        "setp.lt.u32 %p2, %r1, 5; @%p2 ret; shfl.sync.bfly.b32 %r5, %r4, 1, 31, -1;",
        """setp.lt.u32 %p2, %r1, 5; @%p2 bra AWAY; BACK: shfl.sync.bfly.b32 %r5, %r4, 1, 31, -1;
        bra END; AWAY: bra BACK; END: """,
    ),
    "unfinished copy": (
        "asynchronous copy",
        COPY + "cp.async.wait_group 1;" + OWN,
        COPY + "cp.async.wait_group 0;" + OWN,
    ),
    "peer not started": ("not have started", WRITE + READ_PEER, WRITE + MEET + READ_PEER + MEET),
    "peer exits": ("may exit", WRITE + MEET + READ_PEER, WRITE + MEET + READ_PEER + MEET),
    "relaxed arrival": (
        "race: read",
        WRITE + MEET.replace("release", "relaxed") + READ_PEER + MEET,
        "",
    ),
    "store that nobody waits for": planted("before a wait", WAIT, ""),
    "barrier in place of the wait": planted("before a wait", WAIT, MEET),
    "wait for the wrong phase": planted("deadlock", "[%r6], 0;", "[%r6], 1;"),
    "exit before a store has come": planted("may exit", WAIT + TAKE, ""),
    "store counted by the sender": planted("different blocks", "[%r7];", "[%r6];"),
    "too many bytes announced": planted("deadlock", "[%r6], 4;", "[%r6], 8;"),
    "too few bytes announced": planted("more bytes", "[%r6], 4;", "[%r6], 2;"),
    "no arrival": planted("deadlock", EXPECT, ""),
    "mbarrier that is not fenced": planted("may not be initialized", FENCE, ""),
    "mbarrier made after the meeting": planted(
        "may not be initialized", INIT + FENCE + RELAXED, RELAXED + INIT + FENCE + SYNC
    ),
    "store over a word that is being read": (
        "race: write",
        WRITE + MEET + OWN + EXCHANGE,
        WRITE + MEET + OWN + MEET + EXCHANGE,
    ),
    "float atomic": ("floating-point atomic", "red.global.add.f32 [%rd2], %r4;", ""),
}


def run(body, x=None):
    x = np.arange(128, dtype="u4") if x is None else x
    buffers = [Buffer(x.view("u1"), "input"), harness.blank((128,), x.dtype, "output")]
    launch = emulator.Launch(_FRAME.replace("BODY", body + STORE), 2, 64, 2, 256)
    return emulator.run(launch, buffers), buffers[1].data.view(x.dtype)


class PlantedFaultTest(parameterized.TestCase):
    @parameterized.parameters(*FAULTS)
    def test_fault(self, name):
        message, faulty, mended = FAULTS[name]
        self.assertCountEqual(run(mended)[1], range(128))
        with self.assertRaisesRegex(Fault, message):
            run(faulty)

    @parameterized.parameters(
        "popc.b32 %r4, %r4;",
        "add.cc.u32 %r4, %r4, 1;",
        "max.xorsign.abs.f32 %r4, %r4, %r4;",
        "ld.local.b32 %r4, [%rd1];",
        "mov.u32 %r4, %clock;",
        "shfl.sync.up.b32 %r4, %r4, 1, 0, -1;",
    )
    def test_the_unknown_is_refused(self, body):
        with self.assertRaises(Unsupported):
            run(body)

    def test_only_max_nan_keeps_nan(self):
        x = np.full(128, np.nan, "f4")
        assert_close(run("max.f32 %r4, %r4, 0f3F800000;", x)[1], np.ones(128))
        assert_close(run("max.NaN.f32 %r4, %r4, 0f3F800000;", x)[1], x)

    def test_bank_conflicts_are_counted(self):
        self.assertEqual(run(WRITE + SYNC + READ)[0].bank_conflicts, 0)
        two_way = "shl.b32 %r3, %r1, 3; and.b32 %r3, %r3, 255;"
        self.assertEqual(run(WRITE + SYNC + two_way + READ)[0].bank_conflicts, 4 * 16)


class PallasTrapTest(parameterized.TestCase):
    """Plain Pallas kernels that compile and pass JAX's interpreter, but whose PTX is faulty."""

    def setUp(self):
        require_toolchain()
        from jax.experimental.pallas import mosaic_gpu

        self.plgpu = mosaic_gpu

    def emulate(self, body, x, **options):
        result = jax.ShapeDtypeStruct(x.shape, jnp.float32)
        kernel = self.plgpu.kernel(body, out_type=result, **options)
        buffers = [
            Buffer(x.reshape(-1).view("u1"), "input"),
            harness.blank(x.shape, result.dtype, "output"),
        ]
        report = offline.report_of(kernel, x)
        launch = dataclasses.replace(report.launch, allows_echoes=True)
        emulator.run(launch, [buffers[i] for i in report.parameters])
        return buffers[1].data.view("f4").reshape(x.shape)

    def load(self, ref):
        layout = self.plgpu.Layout.WG_STRIDED(ref.shape, 8)
        return self.plgpu.load(ref, layout=layout, optimized=False).astype("f4")

    def test_warpgroups_share_the_scratch_of_a_reduction(self):
        def body(x, out):
            row = self.load(x.at[lax.axis_index("w")])
            out[lax.axis_index("w")] = row - row.max()

        x = normal(0, 2, 1024)
        assert_close(self.emulate(body, x[:1], num_threads=1, thread_name="w"), x[:1] - x[0].max())
        with self.assertRaisesRegex(Fault, "race"):
            self.emulate(body, x, num_threads=2, thread_name="w")

    def test_bool_is_read_as_packed_bits(self):
        def body(x, out):
            out[...] = self.load(x)

        x = normal(0, 1024) > 0
        assert_close(self.emulate(body, x.astype("i1")), x)
        self.assertFalse(np.array_equal(self.emulate(body, x), x))

    def test_a_wide_load_at_an_odd_offset(self):
        tiling = self.plgpu.Tiling(((4, 128), (4,)))
        layout = self.plgpu.Layout.TILED(tiling, (-3,), (-2,), -1)

        def body(x, out):
            window = self.plgpu.load(x.at[:, pl.ds(1, 128)], layout=layout, optimized=False)
            out[:, pl.ds(0, 128)] = window

        with self.assertRaisesRegex(Fault, "misaligned 16-byte"):
            self.emulate(body, normal(0, 4, 256))

    @parameterized.parameters(True, False)
    def test_a_cluster_arrival_does_not_wait_for_other_warps(self, arrives_early):
        plgpu = self.plgpu

        def body(x, out, partial, barrier):
            row = self.load(x.at[lax.axis_index("c")])
            partial[...] = row.sum()
            plgpu.barrier_arrive(barrier)
            plgpu.barrier_wait(barrier)
            total = sum(plgpu.cluster_ref(partial, {"c": jnp.int32(c)})[...] for c in range(2))
            if arrives_early:
                plgpu.barrier_arrive(barrier)
            out[lax.axis_index("c")] = row + total
            if not arrives_early:
                plgpu.barrier_arrive(barrier)
            plgpu.barrier_wait(barrier)

        x, scratch = (
            normal(0, 2, 1024),
            [plgpu.SMEM((), jnp.float32), plgpu.ClusterBarrier(collective_axes=("c",))],
        )
        options = dict(scratch_types=scratch, cluster=(2,), cluster_names=("c",))
        if arrives_early:
            with self.assertRaisesRegex(Fault, "may exit|deadlock"):
                self.emulate(body, x, **options)
        else:
            assert_close(self.emulate(body, x, **options), x + x.sum(), atol=1e-4)


class PackingTest(parameterized.TestCase):
    @parameterized.parameters(([3], [0x03]), ([1, -2], [0xE1]), ([1, 2, -1], [0x21, 0x0F]))
    def test_four_bit_values_fill_whole_bytes(self, values, packed):
        x = np.array(values, jnp.int4)
        self.assertEqual(harness.device_bytes(x).tolist(), packed)
        self.assertLen(harness.blank(x.shape, x.dtype, "input").data, len(packed))
