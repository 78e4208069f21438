"""Evaluates a formula and its gradient on a batch. Nothing here depends on a kernel or a prior.

autograd, distributed       integration with autograd, torch.compile, masks and torch.distributed
derivatives                 the autograd nodes: second derivatives and torch.func transforms
pairs, projections          the two reductions: a mean over sample pairs, or over 1-d projections
fourier_features            cos and sin of the projections, and their weighted sums
blocks                      tiling, which keeps memory linear in n
random_blocks               the block estimator, which keeps time linear in n
quadrature, interpolation   numerical integration, and polynomial approximations of the integrals
arithmetic                  the choice of dtype and routine for each device
cuda                        Triton kernels and CUDA graphs; imports nothing else from this package
random_state                repeats the random numbers of a call
validation                  argument checks
private_torch               calls to private torch APIs
"""
