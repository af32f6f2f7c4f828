import os

# The tests' networks are too small to gain from threads, whose number would also change the rounding.
os.environ.setdefault("OMP_NUM_THREADS", "1")
