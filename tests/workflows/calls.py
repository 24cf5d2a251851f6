"""Ordinary calls, of the kinds that the libraries' user guides teach. `inputs` has their names.

A line is an expression, or statements that end in one.
"""

DASK = """
x + y
2 * x - y / 3
x ** 2 + np.sin(y)
x + row
x * da.from_array(row, chunks=3)
x - x.mean(axis=0)
x + da.ones(x.shape, chunks=x.chunks)
da.zeros_like(x) + x
da.full_like(x, 2.5)
da.where(x > 0.5, x, 0)
da.where(mask, x, y)
da.clip(x, 0.2, 0.8)
da.maximum(x, row)
da.isnan(gaps)
da.nan_to_num(gaps)
da.round(x, 2)
da.isclose(x, y, atol=0.1)
da.allclose(x, x)
da.modf(x * 5)
divmod(n, 3)
x.astype("f4")
(x + 1j * y).conj().imag
da.select([x < 0.2, x > 0.8], [x, y], default=-1)
da.choose(n % 2, [x, y])
x.sum()
x.mean(axis=1)
x.std(axis=0, ddof=1)
x.max(axis=0)
x.prod(axis=1)
(x > 0.9).any(axis=0)
da.moment(x, 3)
da.nanmean(gaps, axis=0)
da.nanstd(gaps)
da.nanmax(gaps, axis=0)
x.argmax(axis=0)
x.argmin()
da.nanargmax(gaps, axis=0)
da.ptp(x, axis=0)
da.count_nonzero(n)
da.average(x, axis=1, weights=row)
da.median(x, axis=0)
da.nanmedian(gaps, axis=0)
da.quantile(x, 0.25, axis=0)
da.nanquantile(gaps, [0.25, 0.75], axis=0)
da.percentile(v, [25, 50])
x.cumsum(axis=0)
da.nancumsum(gaps, axis=1)
x.topk(3, axis=0)
x.argtopk(2, axis=0)
da.coarsen(np.mean, x, {0: 2, 1: 2})
da.diff(x, axis=0)
da.gradient(x, axis=0)
da.ediff1d(v)
da.trace(x)
x[2:9, ::2]
x[::-1, 3]
x[3, 4]
x[[7, 0, 3]]
x[:, row > 0.5]
x[x > 0.5]
v[n[:, 0]]
x.vindex[[0, 5, 9], [1, 2, 7]]
x.blocks[1, 0]
da.take(x, [1, 5, 5], axis=1)
da.compress(row > 0.5, x, axis=1)
da.extract(mask, x)
x[0] = 2.5; x
x[2:5] = row; x
x[:, 1:3] = y[:, :2]; x
x[[1, 7]] = -1; x
x[x > 0.5] = 0; x
x[:, row > 0.5] = 0; x
v[v > 0.5] = np.nan; v
v[n[:2, 0]] = -1; v
x.T
x.reshape(12, 2, 4)
x.ravel()
x[:, None].squeeze()
da.broadcast_to(v, (3, 12))
da.concatenate([x, y], axis=1)
da.concatenate([x, row[None]])
da.stack([x, y])
da.stack([x[0], row])
da.block([[x, y], [y, x]])
da.append(v, [1.0, 2.0])
da.insert(v, 3, 9.0, axis=0)
da.delete(x, [1, 2], axis=0)
da.roll(x, 3, axis=0)
da.rot90(x)
da.repeat(x, 2, axis=0)
da.tile(x, (1, 2))
da.pad(x, 2)
da.pad(x, 2, mode="reflect")
da.pad(x, 1, mode="edge")
da.pad(x, 2, mode="linear_ramp", end_values=1)
da.pad(x, 1, mode="mean")
da.tril(x)
da.diag(v)
da.diagonal(x)
da.meshgrid(v, v)
x.rechunk((12, 2))
x.rechunk((3, 8), method="tasks")
x.shuffle([[5, 0, 7], [1, 2, 3, 4], [6, 8, 9, 10, 11]], axis=0)
x.map_blocks(np.sqrt)
x.map_overlap(np.roll, depth=1, boundary="periodic", shift=1, axis=0)
x.map_overlap(np.negative, depth=1, boundary=0)
da.lib.stride_tricks.sliding_window_view(x, 3, axis=0).mean(axis=-1)
da.apply_along_axis(np.sum, 0, x)
da.apply_gufunc(np.sum, "(i)->()", x.rechunk({1: -1}), axis=-1, vectorize=True)
x @ y.T
x @ row
da.dot(x.T, y)
da.tensordot(x, y, axes=2)
da.einsum("ij,ij->i", x, y)
da.outer(v, v)
da.cov(x.T)
da.corrcoef(x.T)
da.linalg.norm(x, axis=0)
da.linalg.svd(x.rechunk({0: 6, 1: -1})[:, :4])[1]
abs(da.linalg.qr(x.rechunk({0: 6, 1: -1})[:, :4])[1])
da.linalg.solve(square, x[:8, 0].rechunk(4))
da.linalg.inv(square)
da.linalg.cholesky(square, lower=True)
da.fft.fft(x.rechunk({1: -1}))
da.fft.irfft(da.fft.rfft(x.rechunk({0: -1}), axis=0), axis=0)
da.fft.fft_wrap(scipy.fft.fft)(x.rechunk({1: -1}))
da.fft.fftshift(x)
da.histogram(x, bins=5, range=(0, 1))[0]
da.histogram2d(x.ravel(), y.ravel(), bins=3, range=[(0, 1), (0, 1)])[0]
da.bincount(n.ravel(), minlength=12)
da.bincount(n[:, 0], weights=da.ones(12, chunks=4), minlength=12)
da.digitize(x, np.array([0.2, 0.5]))
da.searchsorted(da.arange(0, 1, 0.1, chunks=5), v)
da.unique(n)
da.unique(n, return_counts=True)
da.isin(n, [1, 3])
da.nonzero(x > 0.5)
da.argwhere(n == 3)
stats.ttest_1samp(v, 0.5)
da.ma.masked_greater(x, 0.5).mean(axis=0)
np.asarray(x)
float(x.sum())
x[x > 0.5].compute_chunk_sizes()
"""

XARRAY = """
t - 273.15
t * np.cos(np.deg2rad(t.lat))
t - t.isel(time=0)
t + climate
xr.zeros_like(t) + t
xr.full_like(t, 1.5)
np.sqrt(ds.rain) * ds.t
t.where(t > 280)
t.where(t.lat > 0)
t.where(t.lat > 0, 0, drop=True)
xr.where(t.lon > 100, t, climate)
t.fillna(0)
t.fillna(climate)
t.isnull()
t.clip(275, 285)
t.round(1)
ds.rain.astype("f4")
ds.rain.round().isin([1, 2])
t.dropna("time")
t.combine_first(ds.rain)
t.mean()
ds.mean("time")
t.sum("time", min_count=1)
t.std(["lat", "lon"])
t.max("time")
t.count("time")
t.median("time")
t.chunk(time=-1).quantile([0.1, 0.9], "time")
t.argmax("time")
t.idxmax("time")
t.cumsum("time")
t.diff("time")
ds.rain.differentiate("lat")
ds.rain.integrate("lat")
t.weighted(np.cos(np.deg2rad(t.lat))).mean(["lat", "lon"])
t.weighted(t.time.dt.days_in_month).sum("time")
t.weighted(np.cos(np.deg2rad(t.lat))).std("lat")
xr.dot(ds.rain, t.lat)
xr.corr(t, ds.rain, dim="time")
xr.cov(t, ds.rain, dim="time")
ds.rain.polyfit("time", 1).polyfit_coefficients
xr.polyval(ds.rain, xr.DataArray([1.0, 2.0], coords={"degree": [0, 1]}))
t.rolling(time=3, center=True).mean()
t.rolling(time=3, min_periods=1).sum()
t.rolling(time=4).std()
t.rolling(lat=2, lon=2).max()
t.rolling(time=3).construct("window")
t.coarsen(time=6).mean()
t.coarsen(lon=4, boundary="pad").max()
t.sel(time="2001")
t.sel(lat=12, method="nearest")
t.isel(time=[3, 1, 20])
t.sel(lat=xr.DataArray([-10, 30], dims="site"), lon=xr.DataArray([0, 120], dims="site"))
t.loc[{"lat": 10}] = 0; t
t.sortby("lat", ascending=False)
t.reindex(lat=[-10, 0, 10])
t.shift(time=1)
t.roll(lon=2, roll_coords=True)
t.pad(lon=1, mode="wrap")
t.interp(lat=[-5.0, 5.0])
t.chunk(time=-1).interpolate_na("time")
t.transpose("lon", ...)
t.stack(cell=["lat", "lon"]).unstack()
t.expand_dims(member=2)
xr.broadcast(t, t.lat)[1] + t
xr.align(t[:20], t[4:], join="outer")
xr.concat([t, t + 1], "member")
xr.concat([t.isel(time=0, drop=True), climate], "member")
xr.merge([t[:20], ds.rain[4:]], join="outer")
ds.to_dataarray()
xr.apply_ufunc(np.hypot, t, ds.rain, dask="parallelized")
t.map_blocks(xr.DataArray.round)
t.equals(t)
t.values
t.to_numpy()
t.compute().values
t.isel(lat=0, lon=0).to_pandas()
ds.to_dataframe()
"""

#: Each is run with flox and without.
GROUPS = """
t.groupby("time.month").mean()
t.groupby("time.season").sum()
ds.groupby("time.year").mean()
t.groupby("time.month") - t.groupby("time.month").mean()
t.groupby("time.season").max()
t.groupby("time.season").count()
t.groupby("time.season").std()
t.groupby("time.season").first()
t.chunk(time=-1).groupby("time.season").median()
t.groupby_bins("lat", [-90, 0, 90]).mean()
t.groupby(region).mean()
t.groupby(["time.year", "time.season"]).mean()
t.resample(time="YS").mean()
t.resample(time="QS").sum()
t.resample(time="QS").min()
t.isel(time=[0, 1, 3, 14]).resample(time="MS").mean()
t[:3].resample(time="10D").ffill()
"""

IMAGE = """
ndfilters.gaussian_filter(image, 1.5)
ndfilters.gaussian_gradient_magnitude(image, 1)
ndfilters.gaussian_laplace(image, 1)
ndfilters.uniform_filter(image, 3)
ndfilters.median_filter(image, 3)
ndfilters.maximum_filter(image, 3)
ndfilters.percentile_filter(image, 20, 3)
ndfilters.sobel(image)
ndfilters.laplace(image)
ndfilters.convolve(image, np.ones((3, 3)))
ndfilters.threshold_local(image, 5)
ndmorph.binary_dilation(image > 0.7)
ndmorph.binary_opening(image > 0.3, structure=np.ones((2, 2), bool))
ndmeasure.label(image > 0.6)
np.asarray(ndmeasure.label(image > 0.6)[0])
ndmeasure.area(image, labels, [1, 2])
ndmeasure.mean(image, labels, [1, 2])
ndmeasure.maximum(image, labels, [1, 2])
ndmeasure.center_of_mass(image, labels, [1, 2])
ndinterp.affine_transform(image, np.diag([0.9, 1.1]), order=1, output_chunks=(16, 16))
ndinterp.spline_filter(image, depth=8)
ndfourier.fourier_gaussian(image, 1)
"""

STORES = """
x.to_zarr(path); zarr.open_array(path)[:]
with threads: x.to_hdf5(path, "x"); h5py.File(path)["x"][:]
z = zarr.create_array(path, shape=x.shape, chunks=(4, 4), dtype="f8"); x.store(z); z[:]
da.to_npy_stack(path, x); da.from_npy_stack(path)
ds.to_zarr(path, consolidated=False); xr.open_zarr(path, consolidated=False)
t.to_zarr(path, encoding={"t": PACKED}, consolidated=False); xr.open_zarr(path, consolidated=False)
ds.to_netcdf(path, engine="h5netcdf"); xr.load_dataset(path)
t.to_netcdf(path, engine="h5netcdf", encoding={"t": PACKED}); xr.load_dataset(path)
with threads: ds.to_netcdf(path, engine="scipy"); xr.load_dataset(path)
ds.compute().to_netcdf(path, engine="h5netcdf"); xr.load_dataset(path)
x.to_dask_dataframe().compute()
"""
