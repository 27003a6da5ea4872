"""Every number that decides a finding. They are internal, and explained in docs/findings.md."""

# Shares of wall time after warm-up.
WARNING_SHARE = 0.15
NOTE_SHARE = 0.05
LIVE_SHARE = 0.25  # said during training
SMALLEST_COST = 0.001  # seconds per step; below this, it is the loop's own overhead
SMALLEST_LOOP_COST = 0.003  # Lightning's own loop, on a slow machine
SMALLEST_WORKER_WAIT = 0.002  # taking a ready batch from a worker costs about this much
SMALLEST_TAKING_COST = 0.0005  # where that is all that the workers do
TAKING_A_BATCH, TAKING_SHARE = 0.006, 0.4  # and on a busy machine up to this, which is only a note below that share

# What the loader does while training waits for it, as a share of its time on or queued for a core.
COMPUTING = 0.6
BLOCKED = 0.3
READ_BYTES_PER_STEP = 8192
READING_SAMPLES = 0.15  # reads recur, unlike an import's

WORKER_HEADROOM = 1.15
MOST_WORKERS = 32
STORAGE_WORKERS = 2
TUNING_GAIN = 1.05

DEEP_QUEUE = 8
DRAINING_STEPS = 16
SLOWEST_DRAIN = 0.1  # batches lost per step

QUEUED_FOR_A_CORE = 0.2
CORES_IN_USE = 0.75

THROTTLED_SHARE = 0.25
PAUSES = 2  # so many long steps are recompiles or hiccups, and no pattern
JETSON_SAMPLES_PER_SECOND = 20

SLOWDOWN_NOTE = 1.15
SLOWDOWN_WARNING = 1.35
SLOWDOWN_EARLY = 1.6  # against a reference that is only the run's first few percent
SLOWDOWN_LIVE = 2.0
SLOWDOWN_APART = 1.05
SMALLEST_SLOWDOWN = 0.002  # seconds per step
MORE_WORK = 1.1

GROWTH_STEPS = 32
GROWTH_EPOCHS = 2
MANY_GRAPHS = 1024
HUGE_EPOCH_BYTES = 300e6
NOTABLE_BYTES_PER_STEP = 10e3
SERIOUS_BYTES_PER_STEP = 50e3
SERIOUS_BYTES = 200e6

GATE_BLOCKS = 10
CLEARLY_FASTER = 1.05

ROTATING_SHARE = 0.3
