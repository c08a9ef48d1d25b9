"""The schedules that each CPU kernel can have, for the tuner and for its log."""
