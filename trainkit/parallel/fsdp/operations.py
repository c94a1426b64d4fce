"""What one of torch's operations does to its arguments, as far as sharding goes."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

aten = torch.ops.aten
ON_LISTS = ("_foreach_", "_fused_adam", "_fused_sgd", "_fused_adagrad", "_amp_foreach_")
_ACROSS_ELEMENTS = ("_foreach_norm", "_foreach_max", "_foreach_powsum", "_amp_foreach_")
_ALSO_ELEMENTWISE = {aten._to_copy, aten.clone, aten.copy_, aten.zero_, aten.fill_, aten.lerp_}
_ALSO_ELEMENTWISE |= {aten.empty_like, aten.zeros_like, aten.ones_like, aten.full_like}


def is_elementwise(op: Any) -> bool:
    name = op.overloadpacket.__name__
    if name.startswith(ON_LISTS):
        return not name.startswith(_ACROSS_ELEMENTS)
    is_simple = len(op._schema.returns) == 1 and torch.Tag.nondeterministic_seeded not in op.tags
    return is_simple and (torch.Tag.pointwise in op.tags or op.overloadpacket in _ALSO_ELEMENTWISE)


def one_at_a_time(args: Any) -> Iterator[list[Any]]:
    """The arguments of an operation on lists, for each item of the lists in turn."""
    for at in range(len(args[0])):
        yield [argument[at : at + 1] if isinstance(argument, list | tuple) else argument for argument in args]


def written_by(op: Any, args: Any, kwargs: dict[str, Any]) -> list[Tensor]:
    specs = op._schema.arguments
    given = dict(zip((spec.name for spec in specs), args, strict=False)) | kwargs
    written = (given.get(spec.name) for spec in specs if spec.alias_info is not None and spec.alias_info.is_write)
    return [leaf for leaf in tree_leaves(list(written)) if isinstance(leaf, Tensor)]
