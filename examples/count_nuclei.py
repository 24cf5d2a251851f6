"""Smooth, threshold and label the nuclei in a slide of stained tissue, with dask-image.

The slide is a mosaic of scikit-image's micrograph of colonic glands, which comes from the Center
for Microscopy And Molecular Imaging and has no known copyright restrictions.
"""

import tempfile

import click
import dask
import dask.array as da
import numpy as np
import scipy.ndimage
import skimage
import zarr
from dask_image import ndfilters, ndmeasure
from distributed import Client

SIGMA = 2


def write_slide(path, copies):
    """Write the haematoxylin stain, which marks nuclei, as a 12-bit image."""
    stain = skimage.color.rgb2hed(skimage.data.immunohistochemistry())[..., 0]
    tile = (stain / stain.max() * 4095).astype("uint16")
    slide = np.pad(tile, (0, len(tile) * (copies - 1)), mode="symmetric")
    side = len(slide) // 2
    zarr.create_array(path, data=slide, chunks=(side, side), overwrite=True)


def find_nuclei(slide):
    """Return each pixel's label, and the number of nuclei."""
    smooth = ndfilters.gaussian_filter(slide.astype("float32"), SIGMA)
    # Persist the mask, since `label` copies its input's graph for each chunk and each border.
    mask = (smooth > smooth.mean() + 1.5 * smooth.std()).persist()
    return dask.persist(*ndmeasure.label(mask))


@click.command(help=__doc__)
@click.option("--copies", default=16, help="How many micrographs make a side of the slide.")
def main(copies):
    import dask_devbuf
    import dask_devbuf.array as dba

    with tempfile.TemporaryDirectory() as folder:
        write_slide(folder, copies)
        slide = da.from_zarr(folder)

        with dask_devbuf.local_cluster(n_workers=2) as cluster, Client(cluster) as client:
            _, count = find_nuclei(dba.asarray(slide))
            count = int(count)
            print(dask_devbuf.report(client))

        smooth = scipy.ndimage.gaussian_filter(slide.compute().astype("float32"), SIGMA)
        threshold = smooth.mean(dtype=float) + 1.5 * smooth.std(dtype=float)
        assert count == scipy.ndimage.label(smooth > threshold)[1]
        print(f"{count} nuclei, which matches SciPy's count.")


if __name__ == "__main__":
    main()
