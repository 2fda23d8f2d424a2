"""What a sub-pipeline inherits."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar, Final

from npipeline._errors import require_instance


@dataclass(frozen=True, kw_only=True)
class CompositeContextConfiguration:
    """What a sub-pipeline inherits, for a composite's `context_configuration=`.

    By default (`DEFAULT`) a child shares its parent's services and sees none of its data.
    `INHERIT_ALL` also gives it the three mappings. Each child gets its own deep copy of them, so
    nothing that it writes reaches its parent or another child, except in shared objects.
    """

    if TYPE_CHECKING:  # at run time, Hypothesis would print these as fields of every example
        DEFAULT: ClassVar[CompositeContextConfiguration]
        INHERIT_ALL: ClassVar[CompositeContextConfiguration]

    inherit_parent_parameters: bool = False
    inherit_parent_items: bool = False
    inherit_parent_properties: bool = False
    inherit_run_identity: bool = True
    inherit_lineage_sink: bool = True
    inherit_execution_observer: bool = True
    inherit_dead_letter_sink: bool = True

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            require_instance(name, value, bool)


CompositeContextConfiguration.DEFAULT = CompositeContextConfiguration()
CompositeContextConfiguration.INHERIT_ALL = CompositeContextConfiguration(
    inherit_parent_parameters=True, inherit_parent_items=True, inherit_parent_properties=True
)


class CompositeContextKeys:
    """The `PARENT_` keys are in a child's `properties`. `INPUT_ITEM` is a harness parameter."""

    INPUT_ITEM: Final = "npipeline.input_item"
    PARENT_NODE_ID: Final = "npipeline.parent_node_id"
    PARENT_PIPELINE_ID: Final = "npipeline.parent_pipeline_id"
    PARENT_PIPELINE_NAME: Final = "npipeline.parent_pipeline_name"
