"""The paper's formulas: discrepancies between a batch and a prior. In reading order:

kernels, priors         the components: a radial profile phi, and a score s
mmd, ksd                the two discrepancies in R^d (Sections 3.2 and 3.3)
sliced                  their means over projections, closed-form and sampled (3.4 to 4.1)
spectral, sphere        random Fourier features (3.3.1), and the unit sphere (Appendix H)
objective, lejepa       the alignment term, and a replacement for lightly's LeJEPALoss
regularizers, weights   the named regularizers of Table 1, and their weights
norm_penalty            a penalty on batches that are much wider than the prior
discrepancy, special    the base classes, and the hypergeometric functions 1F1 and 2F1

Each formula has hand-written derivatives. ``kerjepa_core.engine`` evaluates it.
"""
