from schedules.instruction_sets import *  # noqa: F403
