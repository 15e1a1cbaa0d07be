from schedules.nodes import *  # noqa: F403
