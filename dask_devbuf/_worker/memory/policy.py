"""The thresholds of the memory policy. They depend on each other, so they are kept together."""

MiB = 2**20

#: Above this share of the limit results are spilled early, so that tasks seldom wait.
SPILL_FROM = 0.8
#: Received results that would fill the pool beyond this share are kept on the host.
ARRIVAL_SHARE = 0.9
#: Spilled results take no more than this share of the pinned memory; transfers need the rest.
PINNED_SPILL_SHARE = 0.75
#: A device result with this many host bytes is also spilled when host memory is short.
HOST_HEAVY_FROM = MiB

#: Until one of its kind has finished, a task is expected to allocate this many times its inputs.
FIRST_GUESS = 4
#: Tasks are under pressure if one on each thread would take this share of the limit.
PRESSURE_SHARE = 0.5
#: Inputs of up to this many bytes are checksummed even when pressure is merely possible.
CHEAP_CHECKSUM = 16 * MiB

#: A wait is logged once it has lasted so many seconds.
LONG_WAIT = 10.0
#: Seconds from finding a request hopeless to failing it. A message that releases results may be on
#: its way, and Dask's threads drop arrays only a moment after they have finished with them.
LAST_CHANCE = 0.5
#: Other libraries free memory unannounced, so while they hold any, waiters poll at this interval.
FOREIGN_POLL = 0.05
#: A task marked `loads_inputs_lazily` does so if its inputs add up to over this share of the pool.
#: It is then expected to need that share, so that no two such tasks run together.
LAZY_INPUTS_FROM = 0.5
