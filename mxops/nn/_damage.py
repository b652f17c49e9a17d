"""How much of the error at the output each layer causes, and the table that shows it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from mxops._calibration.closeness import relative_error
from mxops.nn._fits import Fit
from mxops.nn._reports import print_table
from mxops.nn._samples import Batch
from mxops.nn._sites import EMBEDDING, Additions, Arrival, Runner, Site, complete
from mxops.ops.quantize import FULL_PRECISION

from tqdm import tqdm

HEADINGS = ("Layer", "Weights", "Input", "Notes", "Damage")
FOOTNOTE = (
    "Damage: the layer's share of the squared error at the output. More bits help most there."
)


def measure_damage(
    runner: Runner, fits: Mapping[Site, Fit], batches: Sequence[Batch]
) -> dict[Site, float]:
    """Runs the float net once for each layer, with the rounding of that layer alone."""

    def outputs(batch: Batch, noisy: Site | None) -> list[Any]:
        return [y.asnumpy() for y in complete(runner.start(batch.inputs), partial(product, noisy))]

    def product(noisy: Site | None, arrival: Arrival) -> Any:
        y = arrival.in_float()
        return y + fits[noisy].noise(arrival) if arrival.call.site is noisy else y

    wanted = [outputs(batch, None) for batch in batches]
    return {
        site: relative_error([outputs(batch, site) for batch in batches], wanted)
        for site in tqdm(fits, "Ranking", unit="layer", leave=False)
    }


def print_damage(
    damage: Mapping[Site, float], fits: Mapping[Site, Fit], additions: Mapping[Site, Additions]
) -> None:
    total, table = sum(damage.values()) or 1, []
    for site in sorted(damage, key=lambda site: -damage[site]):
        weights, inputs = additions[site].weight_quantizer, additions[site].input_quantizers
        has_no_levels = fits[site].input_bits[site] != FULL_PRECISION and not inputs
        levels = list(dict.fromkeys(each.levels for each in inputs.values()))
        if len(levels) > 1:
            levels = [f"{fits[site].input_bits[site]} bits"]
        notes = filter(None, [fits[site].note, "only zeros seen" if has_no_levels else ""])
        table.append(
            (
                site.name,
                weights.levels if weights else "float",
                levels[0] if levels else "" if site.op == EMBEDDING else "float",
                ", ".join(notes),
                f"{damage[site] / total:.1%}",
            )
        )
    if table:
        print_table([HEADINGS, *table], text_columns=4)
        print(FOOTNOTE)
