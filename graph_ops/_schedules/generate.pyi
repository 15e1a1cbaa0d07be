from schedules.generate import *  # noqa: F403
