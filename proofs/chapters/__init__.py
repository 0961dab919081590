"""The chapters of the derivation, in the order of the page.

A function that returns one entry of an indexed quantity has the name of its symbol: `z(j)` is z_j.
"""

from . import (
    attention,
    batchnorm,
    centralisation,
    circuit,
    counterexamples,
    gradients,
    minibatch,
    networks,
    optimal,
    small_circuits,
    summation,
    terms,
)

CHAPTERS = (
    gradients.CHAPTER,
    terms.CHAPTER,
    summation.CHAPTER,
    networks.CHAPTER,
    counterexamples.CHAPTER,
    batchnorm.CHAPTER,
    centralisation.CHAPTER,
    circuit.CHAPTER,
    small_circuits.CHAPTER,
    optimal.CHAPTER,
    minibatch.CHAPTER,
    attention.CHAPTER,
)
