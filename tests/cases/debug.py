from cases.table import NUMBERS, Bad, Case, Table, elementwise_shapes

DEBUG = Table(
    "debug",
    forward=lambda x, **_: x,
    backward=lambda g, x, **_: g,
    dtypes=NUMBERS,
    cases=[Case((2, 3, 5), label='après "conv" (1)'), Case((4,), values=True)],
    bad=[Bad("label must be printable text of at most 256 characters", (3,), label="x" * 257)],
    **elementwise_shapes(),
)
