"""A case table per operator. Every module here is found and run by the conformance suite."""

import importlib
import pkgutil

from cases.table import Table

TABLES = sorted(
    (
        value
        for module in pkgutil.iter_modules(__path__)
        for value in vars(importlib.import_module(f"cases.{module.name}")).values()
        if isinstance(value, Table)
    ),
    key=lambda table: table.name,
)
