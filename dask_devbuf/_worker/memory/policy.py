"""The numbers by which memory is shared out. They bear on each other, so they stand together."""

MiB = 2**20

#: Above this share of the limit results are spilled early, so that tasks seldom wait.
SPILL_FROM = 0.8
#: Arrivals that would fill the pool beyond this share wait on the host.
ARRIVAL_SHARE = 0.9
#: Spilled results take no more than this share of the pinned memory; transfers need the rest.
PINNED_SPILL_SHARE = 0.75
#: A result on the device with this many host bytes beside it is spilled for their sake too.
HOST_HEAVY_FROM = MiB

#: Until one of its kind has finished, a task is expected to allocate this many times its inputs.
FIRST_GUESS = 4
#: Tasks are under pressure if one on each thread would take this share of the limit.
PRESSURE_SHARE = 0.5
#: The checksum of fewer bytes is taken even when pressure is merely possible.
CHEAP_CHECKSUM = 16 * MiB

#: A wait is logged once it has lasted so many seconds.
LONG_WAIT = 10.0
#: Seconds from finding a request hopeless to failing it. A message that releases results may be
#: on its way, and Dask's threads let go of arrays a moment after they have finished with them.
LAST_CHANCE = 0.5
#: Other libraries free memory without a word, so while they hold any it is read this often.
FOREIGN_POLL = 0.05
#: A task that can takes its inputs in turn, if together they are above this share of the pool.
#: It is then expected to need as much, so that no two such tasks run together.
LAZY_INPUTS_FROM = 0.5
