from schedules.size_formulas import *  # noqa: F403
