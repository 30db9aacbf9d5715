"""A Gaussian process that learns where the cost model is wrong: it models log(time / estimate)."""

import itertools
from dataclasses import fields

import numpy as np
from numpy.typing import NDArray

from gemmsmith.families.base import Config
from gemmsmith.tuning.sampler import Sampler, Times

Floats = NDArray[np.float64]
Places = NDArray[np.intp]

# Standard deviations of log(time / estimate), by what shares the error. Of several, the timings choose the likeliest.
DEVICE_SD = 1.0
SLOPE_SD = 0.3  # the cost model may overstate or understate every difference
FAMILY_SD = 0.25
OUTLINE_SDS = (0.08, 0.16)
FINE_SDS = (0.02, 0.04, 0.08)
NOISE_SD = 0.01
SLOW_NOISE = 0.1  # more noise, as a share of the lag behind the best: one that spills says little about its kin

OUTLINE_REACH = 2.0  # in knobs that differ wholly
FINE_REACH = 2.0
HOPELESS = 0.75  # a greater chance of failure counts as certain, or a fast family that never works would stay tempting
SHORTLIST = 600
DRAWS = 512


def knob_features(configs: list[Config], coarse: bool) -> Floats:
    """Rows whose dot product counts the coarse, or the fine, knobs that two configs of a family share.

    Unequal values count for up to a half, by how close they lie in the order of that knob's values.
    """
    blocks = [np.zeros((len(configs), 0))]
    for kind in dict.fromkeys(map(type, configs)):
        rows = [row for row, config in enumerate(configs) if type(config) is kind]
        for name in (item.name for item in fields(kind) if item.metadata["coarse"] == coarse):
            values, ranks = np.unique([getattr(configs[row], name) for row in rows], return_inverse=True)
            if steps := len(values) - 1:
                equal, above = ranks[:, None] == np.arange(steps + 1), ranks[:, None] > np.arange(steps)
                blocks.append(np.zeros((len(configs), 3 * steps + 1)))
                blocks[-1][rows] = np.hstack([equal, above / steps**0.5, ~above / steps**0.5]) * 0.5**0.5
    return np.hstack(blocks)


class Kinship:
    """How alike the cost model's errors on any two configs are expected to be."""

    def __init__(self, configs: list[Config], log_estimates: Floats) -> None:
        self.families = np.unique([config.family for config in configs], return_inverse=True)[1]
        self.lags = log_estimates - log_estimates.min()
        self.coarse, self.fine = knob_features(configs, True), knob_features(configs, False)

    def between(self, rows: Places, columns: Places) -> tuple[Floats, Floats, Floats]:
        """The broad covariance, and the correlations that are owed to the outline and to the fine knobs."""
        kin = self.families[rows, None] == self.families[columns]
        coarse, fine = self.coarse[rows], self.fine[rows]
        coarse_count, fine_count = ((side**2).sum(1, keepdims=True) for side in (coarse, fine))
        fine_shared = fine @ self.fine[columns].T
        outline = kin * np.exp((coarse @ self.coarse[columns].T - coarse_count) / OUTLINE_REACH)
        # Half of what a fine knob does holds throughout its family, and half only among similar configs.
        throughout = (fine_shared + 1e-9 * kin) / (fine_count + 1e-9)
        locally = outline * np.exp((fine_shared - fine_count) / FINE_REACH)
        broad = DEVICE_SD**2 + SLOPE_SD**2 * np.outer(self.lags[rows], self.lags[columns]) + FAMILY_SD**2 * kin
        return broad, outline, (throughout + locally) / 2

    def failure_chances(self, times_us: Times) -> Floats:
        """Failures are learnt apart from times, so that one cannot make a fast outline look slow."""
        failed, everything = np.array([time_us is None for time_us in times_us.values()]), np.arange(len(self.lags))
        if not failed.any():
            return np.zeros(len(everything))
        tried = np.array(list(times_us))
        _, outline, fine = self.between(everything, tried)
        alike = 4 * (self.families[:, None] == self.families[tried]) + outline + fine
        chances = alike @ np.linalg.solve(alike[tried] + 2 * np.eye(len(tried)), failed)
        return np.where(chances > HOPELESS, 1.0, chances.clip(0))


def weighted(parts: tuple[Floats, Floats, Floats], outline_sd: float, fine_sd: float) -> Floats:
    return parts[0] + outline_sd**2 * parts[1] + fine_sd**2 * parts[2]


class Posterior:
    """The belief about every config's log time, given those of the `timed` ones."""

    def __init__(self, kinship: Kinship, log_estimates: Floats, timed: Places, log_times: Floats) -> None:
        residuals = log_times - log_estimates[timed]
        offset = float(np.median(residuals)) if len(timed) else 0.0
        noise = np.diag((NOISE_SD + SLOW_NOISE * (log_times - log_times.min(initial=np.inf))) ** 2)
        among_timed = kinship.between(timed, timed)

        def surprise(sds: tuple[float, float]) -> float:
            root = np.linalg.cholesky(weighted(among_timed, *sds) + noise)
            return float((np.linalg.solve(root, residuals - offset) ** 2).sum() / 2 + np.log(root.diagonal()).sum())

        self.kinship, self.sds = kinship, min(itertools.product(OUTLINE_SDS, FINE_SDS), key=surprise)
        whiten = np.linalg.inv(np.linalg.cholesky(weighted(among_timed, *self.sds) + noise))
        self.explained = weighted(kinship.between(np.arange(len(log_estimates)), timed), *self.sds) @ whiten.T
        self.mean = log_estimates + offset + self.explained @ (whiten @ (residuals - offset))
        prior = DEVICE_SD**2 + (SLOPE_SD * kinship.lags) ** 2 + FAMILY_SD**2 + sum(sd**2 for sd in self.sds)
        self.sd = np.sqrt(np.maximum(prior - (self.explained**2).sum(1), 0))

    def draw(self, places: Places, random: np.random.Generator) -> Floats:
        """Log times by place and draw. Each draw is one way in which all of them could turn out together."""
        explained = self.explained[places]
        covariance = weighted(self.kinship.between(places, places), *self.sds) - explained @ explained.T
        root = np.linalg.cholesky(covariance + 1e-6 * np.eye(len(places)))
        draws: Floats = self.mean[places, None] + root @ random.standard_normal((len(places), DRAWS))
        return draws


class GaussianProcess(Sampler):
    """Chooses the config that is expected to gain most on the best so far, and on the rest of its batch."""

    def __init__(self, estimates: dict[Config, float], seed: int) -> None:
        super().__init__(estimates, seed)
        self.log_estimates = np.log(list(estimates.values()))
        self.kinship = Kinship(self.configs, self.log_estimates)
        self.drawn_for: Times | None = None
        self.places: Places = np.arange(0)

    def choose(self, times_us: Times, pending: list[int]) -> int:
        if times_us != self.drawn_for or np.isin(self.places, pending).all():
            self.imagine(times_us, pending)
        taken = np.isin(self.places, pending)
        to_beat = np.vstack([self.best, self.draws[taken]]).min(0)
        gains = np.maximum(to_beat - self.draws, 0).mean(1)
        return int(self.places[np.where(taken, -1, gains).argmax()])  # where nothing gains, the shortlist's order

    def imagine(self, times_us: Times, pending: list[int]) -> None:
        """Draws outcomes for a shortlist of promising configs, and for the best of those that were timed."""
        random = np.random.default_rng([self.seed, len(times_us)])
        worked = {place: time_us for place, time_us in times_us.items() if time_us}
        timed = np.array(sorted(worked, key=worked.__getitem__), dtype=np.intp)
        posterior = Posterior(self.kinship, self.log_estimates, timed, np.log([worked[place] for place in timed]))
        chances = self.kinship.failure_chances(times_us)

        # Hope varies by chance, so that the many variants of one outline do not fill the list.
        hopes = posterior.mean - posterior.sd * random.uniform(1, 3, len(chances)) - np.log(1.001 - chances)
        order = hopes.argsort()
        self.places = order[~np.isin(order, [*times_us, *pending])][:SHORTLIST]
        leaders = timed[:32]
        draws = posterior.draw(np.concatenate([leaders, self.places]), random)
        self.best = draws[: len(leaders)].min(0) if len(leaders) else draws.max(0)
        fails = random.random((len(self.places), DRAWS)) < chances[self.places, None]
        self.draws, self.drawn_for = np.where(fails, np.inf, draws[len(leaders) :]), times_us
