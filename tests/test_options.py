from datetime import timedelta

import dask
import pytest

from dask_devbuf import DevbufPlugin
from dask_devbuf._device.limits import choose_limits
from dask_devbuf._options import Options

GiB = 2**30


@pytest.mark.parametrize(
    ("spelling", "meaning"),
    [
        *((size, 8 * GiB) for size in (8 * GiB, "8 GiB", "8gib", " 8Gi ", str(8 * GiB), 8.0 * GiB)),
        *((share, 0.8) for share in (0.8, "0.8", "80%", " 80 % ", ".8")),
        ("8GB", 8 * 10**9),
        ("8e9", 8 * 10**9),
        ("100%", 1.0),
        (1, 1.0),
        ("AUTO", None),
    ],
)
def test_sizes_are_read_as_people_type_them(spelling, meaning):
    limit = Options.load({"pool_limit": spelling}).pool_limit
    assert (limit, type(limit)) == (meaning, type(meaning))


@pytest.mark.parametrize(
    "spelling", [0, -1, 80, "80", "120%", "8,5 GiB", "GiB", "lots", "", True, "nan", "inf", [1]]
)
def test_a_bad_size_names_the_option(spelling):
    with pytest.raises(ValueError, match="pool_limit="):
        DevbufPlugin(pool_limit=spelling)


@pytest.mark.parametrize("option", ["backend", "route", "spill", "fuse", "host_fallback", "rerun"])
def test_an_unknown_word_lists_the_choices(option):
    with pytest.raises(ValueError, match=f"{option}='maybe' is not one of"):
        DevbufPlugin(**{option: "maybe"})


@pytest.mark.parametrize(
    ("spelling", "meaning"),
    [
        *((word, True) for word in (True, "true", "Yes", "on", 1)),
        *((word, False) for word in (False, "False", "no", "OFF", 0)),
        *((word, "always") for word in ("always", " Always ")),
    ],
)
def test_fuse_is_read_as_people_type_it(spelling, meaning):
    given = Options.load({"fuse": spelling}).fuse
    with dask.config.set(dask.config.collect_env({"DASK_DEVBUF__FUSE": str(spelling)})):
        assert Options.load().fuse == given == meaning
    assert type(given) is type(meaning)


def each_way(option, spelling):
    """The option as read from an argument, from Dask's config and from the environment."""
    found = [Options.load(DevbufPlugin(**{option: spelling})._options)]
    configs = [{f"devbuf.{option.replace('_', '-')}": spelling}]
    if not isinstance(spelling, timedelta):
        variables = dask.config.collect_env({f"DASK_DEVBUF__{option.upper()}": str(spelling)})
        configs.append({f"devbuf.{option}": variables["devbuf"][option]})
    for config in configs:
        with dask.config.set(config):
            plugin = DevbufPlugin()
        found.append(Options.load(plugin._options))
    return {getattr(options, option) for options in found}


@pytest.mark.parametrize(
    ("spelling", "meaning"), [(True, True), ("yes", True), (False, False), (0, False)]
)
def test_rerun_is_a_switch(spelling, meaning):
    assert each_way("rerun", spelling) == {meaning}


@pytest.mark.parametrize(
    ("spelling", "seconds"),
    [
        *((time, 90) for time in (90, 90.0, "90", "90s", " 90 Seconds ", "1.5m", "9e1")),
        *((time, 600) for time in ("10 minutes", "10 min", timedelta(minutes=10))),
        *((time, 0.5) for time in (0.5, ".5s", "500ms")),
        *((time, 1) for time in (1, "1")),
        *((word, None) for word in (False, "false", "OFF", "no")),
    ],
)
def test_wait_limit_is_read_as_people_type_it(spelling, seconds):
    assert each_way("wait_limit", spelling) == {seconds}


@pytest.mark.parametrize(
    "spelling",
    [
        *(True, "true", "on"),
        *(0, 0.0, "0", "0s", timedelta(0), -1, "-5s", timedelta(seconds=-1)),
        *(float("nan"), "nan", float("inf"), "1e999"),
        *("soon", "minutes", "5 parsecs", "1,5s", "1.2.3s", [1]),
    ],
    ids=repr,
)
def test_a_bad_wait_limit_is_refused_with_the_spellings(spelling):
    message = r"wait_limit=.* is not a positive duration.*False to wait for ever"
    with pytest.raises(ValueError, match=message):
        DevbufPlugin(wait_limit=spelling)
    with dask.config.set({"devbuf.wait-limit": spelling}), pytest.raises(ValueError, match=message):
        DevbufPlugin()


def test_arguments_win_over_the_config():
    environment = {"DASK_DEVBUF__POOL_LIMIT": "1 GiB", "DASK_DEVBUF__SPILL": "no"}
    with dask.config.set({"devbuf": dask.config.collect_env(environment)["devbuf"]}):
        assert Options.load() == Options("auto", GiB, None, "auto", False, True, True, True, 600)
        assert Options.load({"pool_limit": "auto", "route": " Staged"}).pool_limit is None


def test_a_misspelled_config_key_is_named():
    with dask.config.set({"devbuf.pool-limt": 1}), pytest.raises(ValueError, match="pool-limt"):
        DevbufPlugin()


def limits(capacity, sharers=1, **given):
    return choose_limits(Options.load(given), capacity, 10 * GiB, sharers)


def test_shares_are_of_the_gpu_or_else_of_the_worker():
    gpu = (80 * GiB, 80 * GiB)
    assert limits(None) == (6 * GiB, GiB)
    assert limits(gpu) == (68 * GiB, GiB)
    assert limits(gpu, sharers=2)[0] == 34 * GiB
    assert limits(gpu, pool_limit="50%", staging_limit="50%") == (40 * GiB, 5 * GiB)
    assert limits(gpu, staging_limit=0)[1] == 0


def test_an_automatic_limit_fits_what_other_processes_left(caplog):
    assert limits((10 * GiB, 80 * GiB))[0] == 9 * GiB
    assert "pool_limit is only 9.00 GiB" in caplog.text


def test_a_limit_above_the_memory_is_refused():
    with pytest.raises(ValueError, match=r"pool_limit is 81.00 GiB, above the GPU's memory"):
        limits((80 * GiB, 80 * GiB), pool_limit="81 GiB")
    with pytest.raises(ValueError, match=r"staging_limit .* above the worker's memory limit"):
        limits(None, staging_limit="11 GiB")
