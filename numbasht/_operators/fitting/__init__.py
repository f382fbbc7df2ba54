"""Weighted least squares and Wiener filters, by preconditioned conjugate gradients.

A fit minimises Σ w |f - Y B x|² + xᴴ Λ x, where Y is synthesis, B a beam and Λ the inverse of the prior. So
it solves the normal equations A x = B Yᴴ w f, with A = B Yᴴ w Y B + Λ.

    least_squares   the operator, which chooses a preconditioner
    iteration       conjugate gradients, and the decision that they have converged
    multilevel      the preconditioner for masks, and `dense` the one for small, hard problems
    equations       one chunk's normal equations on the device
    objective       their tables by degree, in NumPy
    vectors         the arrays on the device, and the launches on them
"""
