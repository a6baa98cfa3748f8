"""A user's own model and data: `fit`, `linearise` and the optax transformations.

`fit` takes its rows through five stages, which docs/fitting.md explains:

    source → pilot → one pass → estimate → Fit

The source is in `rows` and `source`. The pilot is in `pilot`, which solves a `sample` with `newton`
or `quantile`, in the coordinates of `whitening`. The pass is in `one_pass`, and keeps `tallies`.
`estimate` runs the pilot and the pass and corrects their result, and `fit` presents it.

A **chunk** is data as the user gave it. A **piece** is a pytree of float64 arrays with any number
of rows. A **slab** is a piece that is padded to a fixed size, for a compiled program.
"""
