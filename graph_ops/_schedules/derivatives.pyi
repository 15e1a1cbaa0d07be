from schedules.derivatives import *  # noqa: F403
