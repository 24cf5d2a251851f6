from pathlib import Path

import dask_devbuf
import dask_devbuf.array


def test_the_public_names_are_those_of_the_reference():
    reference = (Path(__file__).parent.parent / "docs" / "api.md").read_text()
    for module in (dask_devbuf, dask_devbuf.array):
        public = {name for name in vars(module) if not name.startswith("_")}
        assert public - {"array", "preload"} == set(module.__all__)
        for name in module.__all__:
            assert f"`{name}" in reference
            members = [m for m in dir(getattr(module, name)) if not m.startswith("_")]
            if name not in ("DevbufPlugin", "OutOfDeviceMemory"):
                assert [member for member in members if member not in reference] == []
