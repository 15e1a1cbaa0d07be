from schedules.window import *  # noqa: F403
