"""Work, counted rather than timed."""

import cProfile
import pstats


def calls_made_by(function):
    profile = cProfile.Profile()
    profile.runcall(function)
    return pstats.Stats(profile).total_calls
