"""Every number that decides what the search trains next. `budget` and `schedule` say how they are used."""

# A good trial's length, before any has been seen.
USUAL_EPOCHS, USUAL_ROWS, FEWEST_USUAL_EPOCHS = 60, 2000, 8
"""A network needs about so many epochs on so many rows. On more rows an epoch has more steps, so it needs fewer."""
FINISHING_LENGTH = 1.5
"""A regularised trial may need so many times the epochs of a baseline that stopped early."""
HEAVY = 5e10
"""Rows times the bytes of a run's state, from which a trial is a long job. Size repeats, where a timing would not."""

# Brackets: trials that start together, and are cut by successive halving.
BRACKET, HEAVY_BRACKET = 18, 6
"""The most trials in a bracket; and in the only bracket of a heavy search that was given no budget."""
TRIAL_LENGTH = 0.7
"""The time to allow for each trial of a bracket, in good trials' lengths."""
STATE_BYTES, SPARE_STATES = 6 << 30, 2
"""The memory for the weights of a bracket, and how many trials' worth is kept for the baseline and the leader."""
KEPT_SHARE = 1 / 3
"""Of the trials, at each cut."""
FEWEST_KEPT = 2
"""Early curves mislead too often to back one trial alone."""
RUNG_SLACK = 0.2
"""A bracket that needs less than this part of a further cut does without it."""
LAST_CUT = 0.6
"""Where the last cut falls, as a share of a good trial's length."""
CUTS_SHARE = 0.8
"""Under a timeout, a rung gets this much of an even split of the time left, since later rungs matter more."""
TRAIN_ON, TRAIN_ON_TIMED = (2, 4), (2, 4, 8)
"""A leader that still improves at the last epoch trains on to these multiples of it."""
TRAIN_ON_SHARE = 0.5
"""Of the time left, for each of those."""
CHOOSING_SECONDS, CHOOSING_SHARE = 0.025, 0.015
"""About what a model takes to choose a bracket, and the most of the time that may go on that."""
CHECK_GROWTH = 1.25
"""Trials that are judged one by one pause whenever their epochs have grown so much, to spare round trips."""

# The outlook of a curve that is still falling.
RECENT_SHARE, MOST_CREDIT = 0.25, 0.2
"""It is expected to fall again as it did in this last share of its epochs, by at most this share of its value."""

# Trials that are judged one by one, against the curves of others.
FEWEST_ROUNDS = 4
"""A sampler that learns from results is asked for at most one part in so many of `n_trials` before it is told any."""
LEADERS = 3
"""A trial is held against the last of so many leaders, or of the best third if that is fewer."""
LAG, ANNEALED_LAG = 1.5, 4.0
"""It stops if it is behind where that one was after so many times fewer epochs. Under a falling rate, a high rate or
strong regularisation trails until the last third, so only a trial that is far behind can be ruled out."""
EARLIEST_STOP, ANNEALED_EARLIEST_STOP = 0.1, 0.25
"""As a share of a full training. While a schedule's rate is high, the curve wavers more than settings move it."""

# When to end a search that was given no budget, or that gets nowhere.
WORTHWHILE_GAIN, MOST_BRACKETS = 0.01, 5
"""It ends when a bracket takes less than this share off the best objective, or after so many."""
MOST_ONE_BY_ONE = 2 * BRACKET
"""Or after so many trials, where a bracket holds too few to show a gain."""
MOST_FAILURES = 2 * BRACKET
"""Any search ends if so many trials fail before one gives a model."""

# The baseline under a timeout. It is never pruned, but it proves nothing unless it finishes.
BASELINE_SHARE, BASELINE_MARGIN = 0.2, 1.2
"""It gets this share of all workers' time in a rung, or else so many times what it needs to end with the bracket."""
BASELINE_LIMIT = 0.36
"""It is put aside if it needs more than this share of all workers' time, so three trainings' time is enough."""
BASELINE_GLANCE, BASELINE_GLANCE_LIMIT = 0.02, 0.1
"""Even then it gets one epoch, so that it has a model: these shares of a rung are allowed for it, and end it."""
BASELINE_LEAD = 3
"""Without a timeout it runs so many times as far as the rung, so that no worker waits for it at the end."""
BASELINE_LAST_SHARE = 0.9
"""Of the time after the search, on a worker that the refit leaves idle."""
STILL_IMPROVING = 2
"""If its best epoch is at most this far back, it is expected to run a good trial's length."""
GUESS_MARGIN = 2
"""On the learner's guess at the seconds of an epoch, until one has been timed."""

# The finalists, which are checked on further folds so that the best wins and not the luckiest.
FINALISTS, FEWEST_RIVALS = 6, 3
"""How many keep their weights, and the fewest for which a further fold is worth training."""
ENOUGH_VALIDATION_ROWS = 3000
"""With so many, one fold ranks them well enough."""
CHECKED_FOLDS, CHECK_SHARE = 2, 0.6
"""Further folds without a timeout. Under one, no bracket starts once these would take this share of the time left."""
FOLD_SHARE, FOLD_OVERRUN = 0.95, 0.05
"""A fold must be expected to fit in this share of the time left. Since half a fold is of no use, it may then take this
share of the whole time from the refit."""

# What the search leaves for refitting and distilling.
REFIT_LENGTH, REFIT_MARGIN = 1.5, 1.2
"""A refit trains so many times as long as its trial took to reach its best, and is allowed so many times that."""
REFIT_SHARE, DISTILLED_SHARE = 0.4, 0.55
"""The most of the whole time for one refit, and for several with or without distillation."""
TEACHERS = 8
"""The most refits in the blend that is distilled."""
FEWEST_TO_DISTIL, TRIALS_PER_TEACHER = 9, 3
"""On a table distilling gains more than twice the trials would, so a search this small earns a smaller blend."""
DISTILLING_REFITS = 1.5
"""The time that distilling takes, in refits."""
DISTILLING_SHARE, TREES_SHARE = 0.22, 0.08
"""On a table, the least of the whole time for distilling, and the share for the trees that join the blend."""
HURRIED = 0.3
"""The least share of its time with which a refit or a distillation is worth starting."""
