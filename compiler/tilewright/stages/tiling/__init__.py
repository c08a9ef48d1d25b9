"""The `tiling` stage: schedules, tiled layouts and packed weights."""
