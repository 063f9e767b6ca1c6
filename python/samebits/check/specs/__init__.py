"""One module for each family of ops. Its `SPECS` holds an `OpSpec` for each op, and nothing else needs to list them."""

import importlib
import pkgutil

from samebits.check.spec import OpSpec

FAMILIES: dict[str, list[OpSpec]] = {
    module.name: importlib.import_module(f"{__name__}.{module.name}").SPECS for module in pkgutil.iter_modules(__path__)
}
ALL_SPECS = {spec.name: spec for specs in FAMILIES.values() for spec in specs}
PUBLIC_SPECS = {name: spec for name, spec in ALL_SPECS.items() if spec.is_public}
