"""The published formulas that compatibility.py runs, and their inputs.

Every public function of the modules in MODULES is run, unless LEFT_OUT gives one of the reasons below.
An argument is chosen by its name. What varies from sample to sample is a float64 array over a plausible
range, a model's parameters are Python numbers, and whatever has a default keeps it, unless GIVEN says more.
"""

from __future__ import annotations

import importlib
import inspect
import math
import warnings
import zlib
from dataclasses import dataclass

import numpy as np

# Of pvlib, all but file readers (iotools), classes (location, modelchain), fits (ivtools), and what works
# on pandas time series (scaling, soiling).
_PVLIB = """
    albedo atmosphere bifacial bifacial.ants2d bifacial.infinite_sheds bifacial.utils clearsky iam inverter
    irradiance pvarray pvsystem shading singlediode snow solarposition spa spectrum temperature tools tracking
    transformer
"""
MODULES = (
    *[f"pvlib.{name}" for name in _PVLIB.split()],
    "skimage.color",
    "sklearn.neural_network._base",
    "seawater",
    "thermofeel",
)

LEFT_OUT = {
    "needs timestamps or pandas objects, or gives only those": """
        pvlib.bifacial.pvfactors_timeseries
        pvlib.clearsky: haurwitz detect_clearsky
        pvlib.irradiance: dirint dirindex gti_dirint complete_irradiance
        pvlib.pvsystem: scale_voltage_current_power combine_loss_factors
        pvlib.snow: fully_covered_nrel coverage_nrel
        pvlib.solarposition: get_solarposition spa_c spa_python sun_rise_set_transit_spa pyephem ephemeris
        pvlib.solarposition: sun_rise_set_transit_ephem calc_time pyephem_earthsun_distance hour_angle
        pvlib.solarposition: nrel_earthsun_distance sun_rise_set_transit_geometric
        pvlib.spectrum: calc_spectral_mismatch_field average_photon_energy get_example_spectral_response
        pvlib.temperature: fuentes prilliman
        pvlib.tools: localize_to_utc datetime_to_djd djd_to_datetime get_pandas_index
        pvlib.pvsystem.singlediode
    """,
    "reads files": """
        pvlib.clearsky.lookup_linke_turbidity
        pvlib.pvsystem.retrieve_sam
        pvlib.spectrum.get_reference_spectra
    """,
    "fits parameters to data": """
        pvlib.iam: convert fit
        pvlib.inverter.fit_sandia
        pvlib.pvarray.fit_pvefficiency_adr
    """,
    "is a Python loop over single samples": """
        pvlib.irradiance: ghi_from_poa_driesse_2023 ghi_from_poa_driesse_2024
        pvlib.pvsystem.max_power_point
        pvlib.spa: solar_position_loop solar_position_numba
        seawater.cndr
    """,
    "takes no array of samples, or does nothing": """
        pvlib.spa: jcompile nocompile julian_day_dt
        pvlib.pvsystem: pvwatts_losses dc_ohms_from_percent
        pvlib.tracking.calc_cross_axis_tilt
        skimage.color.xyz_tristimulus_values
        sklearn.neural_network._base: inplace_identity inplace_identity_derivative
    """,
}


@dataclass(frozen=True)
class Samples:
    """An array of numbers between `low` and `high`. `row` is the shape of one sample.

    `first` are axes before that of the samples. Whole numbers are multiplied by `unit`.
    """

    low: float | tuple[float, ...]
    high: float | tuple[float, ...]
    row: tuple[int, ...] = ()
    whole: bool = False
    nans: bool = True
    first: tuple[int, ...] = ()
    unit: int = 1

    def make(self, rng, elements, edges):
        shape = (*self.first, max(elements // math.prod(self.row), 1), *self.row)
        values = rng.uniform(self.low, self.high, shape)
        if self.whole:
            return values.astype(np.int64) * self.unit
        if edges:  # a third of the elements
            for value in (self.low, self.high, 0.0, -1.0, np.inf, *[np.nan] * self.nans):
                values = np.where(rng.random(shape) < 1 / 15, value, values)
        return values


_RANGES = {
    (0, 100): "zenith solar_zenith apparent_zenith aoi daily_solar_zenith",
    (-10, 90): "solar_elevation apparent_elevation topocentric_elevation_angle "
    "topocentric_elevation_angle_wo_atmosphere topocentric_elevation_angle_without_atmosphere",
    (0, 360): "solar_azimuth surface_azimuth slope_azimuth angle mean_sidereal_time apparent_sidereal_time "
    "geocentric_longitude heliocentric_longitude apparent_sun_longitude sun_mean_longitude x0 x1 x2 x3 x4 "
    "sun_right_ascension geocentric_sun_right_ascension local_hour_angle topocentric_local_hour_angle "
    "topocentric_astronomers_azimuth",
    (0, 90): "surface_tilt masking_angle slope_tilt",
    (-60, 60): "tracker_theta shaded_row_rotation rotation tracker_rotation lat observer_latitude",
    (0, 1000): "ghi dni ghi_clear poa_global poa_direct effective_irradiance altitude observer_elevation",
    (0, 300): "dhi poa_diffuse poa_sky_diffuse poa_ground_diffuse",
    (1320, 1420): "dni_extra extra_radiation",
    (60e3, 105e3): "pressure surface_pressure",
    (1, 12): "airmass airmass_relative airmass_absolute relative_airmass",
    (-10, 40): "temp_air temp_dew tc local_temp",
    (0, 70): "temp_cell temp_mod module_temperature",
    (5, 100): "relative_humidity rh tf",
    (0.01, 0.6): "aod380 aod500 aod_bb aod0 aod1 aod2 aerosol_turbidity_500nm rmad",
    (0.2, 6): "precipitable_water linke_turbidity wvp",
    (0, 15): "wind_speed wind_speed_reference va snow_total snow_events",
    (0, 1): "transmittance clearness_index clearsky_index global_diffuse_fraction shaded_fraction sr qe "
    "snow_coverage slant_height cossza xterm yterm atmospheric_refraction_correction",
    (-1, 1): "number latitude hourangle ga u",
    (-0.4, 0.4): "declination",
    (1, 366): "dayofyear datetime_or_doy",
    (300, 1200): "wavelength",
    (20, 45): "v_dc",
    (0, 290): "p_dc pdc input_power",
    (0, 40): "voltage diode_voltage",
    (0, 5): "current shaded_blocks",
    (5, 9): "photocurrent",
    (30, 38): "s",
    (-1, 30): "t pt",
    (1, 5000): "p depth length",
    (0.6, 1.3): "r rt rtx",
    (-15, 15): "delt ehi_sig ehi_accl",
    (-180, 180): "lon observer_longitude",
    (255, 320): "tk t2_k td_k mrt mrt_k bgt_k wbgt_k",
    (-20, 45): "t2m",
    (0, 800): "ssrd ssr dsrp strd fdir strr q",
    (-3, 3): "pmv",
    (0, 2): "var",
    (0.98, 1.02): "earth_radius_vector",
    (0, 0.03): "jme julian_ephemeris_millennium",
    (0, 0.3): "julian_century julian_ephemeris_century",
    (2451545, 2462500): "julian_day julian_ephemeris_day",
    (1e9, 1.9e9): "unixtime",
    (-0.005, 0.005): "longitude_nutation aberration_correction geocentric_latitude heliocentric_latitude "
    "obliquity_nutation parallax_sun_right_ascension equatorial_horizontal_parallax",
    (23.43, 23.45): "true_ecliptic_obliquity",
    (84370, 84390): "mean_ecliptic_obliquity",
    (-23.5, 23.5): "geocentric_sun_declination topocentric_sun_declination",
}
_COLOUR = Samples(0, 1, (1000, 3))
_LAB = Samples((0, -80, -80), (100, 80, 80), (1000, 3))
_MODULE = {  # in the Sandia database's format
    **dict(zip(["A0", "A1", "A2", "A3", "A4"], [0.928, 0.068, -0.0158, 0.0017, -6.9e-5], strict=True)),
    **dict(zip(["B0", "B1", "B2", "B3"], [1.0, -0.0024, 3.1e-4, -1.2e-5], strict=True)),
    **{"B4": 2.1e-7, "B5": -1.4e-9, "C0": 1.01, "C1": -0.013, "C2": 0.28, "C3": -7.2, "C4": 0.99},
    **{"C5": 0.004, "C6": 1.16, "C7": -0.16, "Isco": 5.09, "Impo": 4.55, "Voco": 59.3, "Vmpo": 48.3},
    **{"Aisc": 4e-4, "Aimp": 1.8e-4, "Bvoco": -0.217, "Mbvoc": 0.0, "Bvmpo": -0.235, "Mbvmp": 0.0},
    **{"N": 1.4, "Cells_in_Series": 96, "IXO": 4.98, "IXXO": 3.19, "FD": 1.0},
}
_INVERTER = {
    **{"Paco": 250.0, "Pdco": 259.5, "Vdco": 40.2, "Pso": 1.77, "Pnt": 0.02, "C0": -2.5e-5, "C1": -9e-5},
    **{"C2": 6.7e-4, "C3": -0.019, "Pnom": 240.0, "Vnom": 35.0, "Pacmax": 250.0, "Vmax": 44.0, "Vmin": 22.0},
    **{"Vdcmax": 50.0, "MPPTHi": 44.0, "MPPTLow": 22.0},
    "ADRCoefficients": [0.0042, 0.024, 0.029, -2e-4, 0.004, -0.002, -0.001, -0.002, 0.001],
}

BY_NAME = {
    **{name: Samples(*bounds) for bounds, names in _RANGES.items() for name in names.split()},
    **dict.fromkeys(["rgb", "xyz", "hsv", "rgbcie", "hed", "stains", "arr", "yuv", "yiq"], _COLOUR),
    **dict.fromkeys(["ypbpr", "ydbdr"], _COLOUR),
    **dict.fromkeys(["lab", "lab1", "lab2", "luv", "lch"], _LAB),
    **{"ycbcr": Samples(16, 235, (1000, 3)), "rgba": Samples(0, 1, (1000, 4))},
    **{"image": Samples(0, 1, (1000,)), "label": Samples(0, 20, (1000,), whole=True)},
    **dict.fromkeys(["X", "Z", "delta"], Samples(-4, 4, (100,))),
    **dict.fromkeys(["y_true", "y_pred", "y_prob"], Samples(0, 1, (10,))),
    "phase": Samples(0, 2, whole=True),
    "conv_matrix": np.array([[0.65, 0.7, 0.29], [0.07, 0.99, 0.11], [0.27, 0.57, 0.78]]),
    **{"module": _MODULE, "inverter": _INVERTER, "fromspace": "RGB", "tospace": "YUV"},
    **{"lambda0": 500.0, "lambda1": 380.0, "lambda2": 500.0, "height_reference": 10.0, "height_desired": 2.0},
    **{"theta_ref": [0, 30, 60, 75, 90], "iam_ref": [1.0, 0.99, 0.94, 0.77, 0.0], "pdc0": 280.0},
    **{"k_a": 0.99, "k_d": -5.0, "tc_d": 0.02, "k_rs": 0.05, "k_rsh": 0.1, "v_mp": 31.0, "i_mp": 8.1},
    **{"v_oc": 38.0, "i_sc": 8.7, "alpha_sc": 0.004, "beta_voc": -0.13, "a_ref": 1.6, "I_L_ref": 8.7},
    **{"I_o_ref": 4e-10, "R_sh_ref": 300.0, "R_s": 0.3, "Adjust": 8.0, "gamma_ref": 1.05, "mu_gamma": -3e-4},
    **{"R_sh_0": 1500.0, "cells_in_series": 60, "saturation_current": 4e-10, "resistance_series": 0.3},
    **{"resistance_shunt": 300.0, "nNsVth": 1.6, "gamma_pdc": -0.004, "resistance": 0.1, "gcr": 0.4},
    **{"axis_tilt": 10.0, "axis_azimuth": 180.0, "collector_width": 2.0, "pitch": 5.0, "total_blocks": 6},
    **{"num_strings": 4, "lower_edge_height": 0.5, "a": -3.47, "b": -0.0594, "deltaT": 3.0, "noct": 45.0},
    **{"module_efficiency": 0.2, "u_const": 11.0, "du_wind": 5.5, "absorptance": 0.88, "height": 1.5},
    **{"no_load_loss": 0.002, "load_loss": 0.007, "transformer_rating": 400.0, "ground_albedo": 0.2},
    **{"ozone": 0.3, "h": 2.0, "albedo": 0.25, "x": 0.5, "delta_t": 67.0, "numthreads": 1, "elev": 100.0},
    **{"temp": 12.0, "atmos_refract": 0.5667, "local_pressure": 1013.25},
    **{"year": Samples(1900, 2100, whole=True), "month": Samples(1, 13, whole=True)},
}

_SITE = {"lat": 40.0, "lon": -105.0}
_STRINGS = (Samples(20, 45),) * 2, (Samples(0, 150),) * 2
GIVEN = {  # where a name means something else, or one of several optional arguments is needed
    "inland_water_dvoracek": {"surface_condition": "clear_water_no_waves"},
    "windspeed_powerlaw": {"exponent": 0.14},
    "marion_diffuse": {"model": "physical"},
    "marion_integrate": {"function": np.cos, "region": "sky"},
    "sandia_multi": {"v_dc": _STRINGS[0], "p_dc": _STRINGS[1]},
    "pvwatts_multi": {"pdc": _STRINGS[1]},
    "haydavies": {name: BY_NAME[name] for name in ("solar_zenith", "solar_azimuth")},
    "erbs_driesse": {"datetime_or_doy": BY_NAME["dayofyear"]},
    "huld": {"cell_type": "csi"},
    "ross": {"noct": 45.0},
    "solar_azimuth_analytical": {"zenith": Samples(0, 1.5)},
    "spectrl2": {"dayofyear": BY_NAME["dayofyear"]},
    **{f"spectral_factor_{n}": {"module_type": "cdte"} for n in ("caballero", "firstsolar", "jrc", "polo")},
    "spectral_factor_pvspec": {"module_type": "monosi"},
    **dict.fromkeys(["sr_to_qe", "qe_to_sr"], {"wavelength": BY_NAME["wavelength"]}),  # noqa: RUF024
    "normalize_max2one": {"a": Samples(-5, 5)},
    "rgb2hsv": {"rgb": Samples(0, 1, (1000, 3), nans=False)},  # for NaN it returns memory that it never set
    "calculate_utci": {"td_k": BY_NAME["td_k"]},
    "calculate_utci_polynomial": {"mrt": Samples(-20, 60)},
    **dict.fromkeys(["solar_position", "solar_position_numpy"], _SITE | {"pressure": 1013.25}),
    "transit_sunrise_sunset": _SITE | {"dates": Samples(11000, 22000, whole=True, unit=86400)},
    "sum_mult_cos_add_mult": {"arr": np.linspace(1, 900, 30).reshape(10, 3), "x": BY_NAME["jme"]},
    "longitude_obliquity_nutation": {"out": Samples(0, 1, first=(2,))},
    "ants2d.get_irradiance": {name: BY_NAME[name] for name in ("dni_extra", "airmass")},
    "calculate_pmv": {"rh": BY_NAME["rh"]},
    "calculate_wbgt_liljegren": {"pressure": Samples(600, 1050), "fdir": Samples(0, 0.9)},
    "gvel": {"ga": Samples(0, 5, (1000,)), "lat": np.linspace(10, 50, 1000), "lon": np.linspace(0, 30, 1000)},
}

# These spread each sample over many angles, wavelengths or rows of panels. They get fewer samples, to make
# arrays of the same size.
SPREAD = {
    **{"marion_diffuse": 32400, "marion_integrate": 32400, "spectrl2": 122, "ants2d.get_irradiance": 110},
    **{"vf_ground_sky_2d": 22, "vf_ground_sky_2d_integ": 21, "vf_row_ground_2d_integ": 40},
    **{"infinite_sheds.get_irradiance": 40, "get_irradiance_poa": 40},
}


def reasons():
    """For each function that is left out, why."""
    found = {}
    for reason, text in LEFT_OUT.items():
        for line in text.strip().splitlines():
            module, _, names = line.strip().partition(": ")
            found |= dict.fromkeys([f"{module}.{name}" for name in names.split()] or [module], reason)
    return found


def public_functions(modules=MODULES):
    for name in modules:
        with warnings.catch_warnings(action="ignore"):
            module = importlib.import_module(name)
        for attribute in dir(module):
            value = getattr(module, attribute)
            if inspect.isfunction(value) and attribute[0] != "_" and value.__module__.startswith(name):
                yield f"{name}.{attribute}", value


def arguments(name, function, elements, edges=False):
    """Keyword arguments with about that many elements in each array. `edges` mixes in 0, NaN and the like."""

    def own(table, otherwise):
        return next((value for key, value in table.items() if name.endswith(f".{key}")), otherwise)

    rng = np.random.default_rng([zlib.crc32(name.encode()), edges])
    elements //= own(SPREAD, 1)

    def made(value):
        if isinstance(value, tuple):
            return tuple(map(made, value))
        return value.make(rng, elements, edges) if isinstance(value, Samples) else value

    given = own(GIVEN, {})
    parameters = inspect.signature(function).parameters.values()
    required = [p.name for p in parameters if p.default is p.empty and p.kind is not p.VAR_KEYWORD]
    return {key: made(given[key] if key in given else BY_NAME[key]) for key in (*required, *given)}
