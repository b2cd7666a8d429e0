"""Reading an argument that names modules, such as `units=`."""

from collections.abc import Callable, Iterable

from torch import nn

from shardwise.engine import choose_units
from shardwise.errors import ShardingError

Selector = nn.Module | type[nn.Module] | Iterable[nn.Module | type[nn.Module]] | Callable[[nn.Module], bool]


def select(model: nn.Module, units: Selector | None) -> list[nn.Module]:
    """The modules, other than the model itself, that become units."""
    if units is None:
        return choose_units(model)
    modules = list(model.modules())
    if callable(units) and not isinstance(units, nn.Module | type):
        return [module for module in modules[1:] if units(module)]
    is_collection = isinstance(units, nn.ModuleList) or not isinstance(units, nn.Module | type)
    if isinstance(units, str) or (is_collection and not isinstance(units, Iterable)):
        raise TypeError(f"units={units!r}: give modules, classes of modules, or a function from a module to a bool.")
    chosen: set[nn.Module] = set()
    known = set(modules)
    for one in units if is_collection else [units]:  # type: ignore[union-attr]
        if not isinstance(one, nn.Module | type):
            raise TypeError(f"units holds {one!r}, which is neither a module nor a class of modules.")
        found = {module for module in modules if isinstance(module, one)} if isinstance(one, type) else {one} & known
        if not found:
            what = f"no {one.__name__}" if isinstance(one, type) else f"not got that {type(one).__name__}"
            raise ShardingError(f"units names something that is not there: the model has {what}.")
        chosen |= found
    return [module for module in modules[1:] if module in chosen]
