"""Fits of any library's arrays.

arguments    checks a caller's arrays, draws random numbers, and chooses who runs the fit
running      runs a fit on arrays whose memory is at hand, and reports how it went
derivatives  the objective's slope in array code, from which both frameworks take their derivatives
jax, torch   those frameworks' rules
"""
