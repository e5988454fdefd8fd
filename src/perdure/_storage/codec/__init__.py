"""The type-exact codec: live values to trees of plain data, and back without running anything."""
