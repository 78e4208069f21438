"""Compile the Triton kernels for an H100, without a GPU. The interpreter does not compile them."""

import triton
from loss_cases import sample_normal
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.runtime.jit import mangle_type

import kerjepa_core as kj
from kerjepa_core.engine import cuda, pairs
from kerjepa_core.engine.cuda import fused_pairs, fused_projections

compiled = []


class CompileOnly:
    def __init__(self, kernel):
        self.kernel = kernel

    def __getitem__(self, grid):
        return self.compile

    def compile(self, *arguments, num_warps=4, **constants):
        types = dict(zip(self.kernel.arg_names, map(mangle_type, arguments), strict=False))
        source = ASTSource(self.kernel, types | dict.fromkeys(constants, "constexpr"), constants)
        compiled.append(triton.compile(source, GPUTarget("cuda", 90, 32), {"num_warps": num_warps}))


fused_projections._reduce_projection = CompileOnly(fused_projections._reduce_projection)
fused_pairs._reduce_row = CompileOnly(fused_pairs._reduce_row)
cuda.can_fuse = lambda z: True
pairs.PairFormula.is_accurate_in_float32 = lambda self, z: False  # as on a GPU

losses = [
    kj.SlicedMMD(slices=2, knots=21),
    kj.SlicedKSD(slices=2, knots=21, estimator="u"),
    kj.regularizer("ksd-finite-laplace", slices=2),
    kj.SpectralMMD(features=2, estimator="u"),
    kj.KSD(kernel=kj.IMQKernel(beta=2.0), prior=kj.LaplacePrior()),
    kj.SlicedKSD(),
]
for loss in losses:
    loss(sample_normal(2, 3, 4).requires_grad_())
assert len(compiled) == len(losses) and all(kernel.asm["cubin"] for kernel in compiled)
