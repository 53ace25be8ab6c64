"""Optional backends, which give the reference's results to rounding, and sooner."""

ACCELERATORS = {
    "quadratic": "quadratic:ClosedForm",
    "sparse": "fused.sparse:Sparse",
    "dual": "compiled.dual:Dual",
    "compiled": "compiled.descents:Compiled",
    "fused": "fused.dense:Fused",
    "small_convolutions": "fused.small_convolutions:SmallConvolutions",
    "grouped_convolutions": "fused.grouped_convolutions:GroupedConvolutions",
    "mapped": "mapped:Mapped",
    "shortcuts": "shortcuts:Shortcuts",
}
"""Where each one's class is, in the order in which they are offered a job. Only those that are reached are imported."""
