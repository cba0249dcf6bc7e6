"""Names that the lessons of release 0.1.0 pass to the lab as strings, and what they are called now."""

MODULES = {
    "gradbook_reference.squash": "gradbook_reference.softcap",
    "gradbook.fused.squash": "gradbook.fused.softcap",
    "gradbook_reference.schedules": "gradbook.head.loops",
    "gradbook_reference.selection": "gradbook.head.selection",
}

# Keyed by the module's present name.
MEMBERS = {
    "gradbook_reference.softcap:squash": "gradbook_reference.softcap:scale_and_cap",
    "gradbook.fused.softcap:squash": "gradbook.fused.softcap:scale_and_cap",
    "gradbook.fused.tiling:at": "gradbook.fused.matrix:at",
    "gradbook.head.loops:Worker.statistics": "gradbook.head.objectives:GeneralPath.start",
    "gradbook.head.loops:Worker.finish": "gradbook.head.objectives:GeneralPath.finish",
    "gradbook.head.loops:Worker.gradient": "gradbook.head.objectives:GeneralPath.gradient",
    "gradbook.head.loops:Worker.scaled": "gradbook.head.objectives:GeneralPath.scaled",
    "gradbook.ops.head_loss:_PrecomputedLoss.eager_backward": (
        "gradbook.ops.head_loss:Precomputing.eager_backward"
    ),
}

TENSORS = {"rest": "other_sum", "picked": "u_target", "barred": "z_excluded", "PICKED": "U_TARGET"}


def source(module: str, member: str) -> list[str]:
    """The module and the member under their present names."""
    name = f"{MODULES.get(module, module)}:{member}"
    return MEMBERS.get(name, name).split(":", 1)
