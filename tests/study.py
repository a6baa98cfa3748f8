"""A large study's results, made by hand from a small stored sweep so that nothing need run."""

import numpy as np

import sgd_vce as vce

from .support import ROOT

FOLDER = ROOT / "tests/data/format-1"
RESULTS = vce.open_results(FOLDER)  # two gains by two step sizes, of which the second diverges
INTERVALS = [
    *("sandwich", "random_scaling", "batch_means", "effective", "corrected", "oracle"),
    *("bootstrap", "t_statistic", "hulc", "my_own"),
]


def make_study():
    """Return 2 × 8 × 2 cells with ten intervals for two contrasts, kept paths, and no bounds.

    The four cells with D = 8 diverge. The MSE is least at D = 3. Coverage is 0.95, but for
    "hulc" at D = 5 with the second gain and contrast: 0.5 at T = 200, and 0.002 at T = 300.
    """
    sizes = np.arange(1, 9)
    study = RESULTS.isel({"step_size.D": [0] * 7 + [1]}).drop_vars(["steps", "burn_in"])
    study = study.assign_coords({"step_size.D": sizes}).expand_dims(steps=[200, 300], axis=2)
    study = study.assign_coords(burn_in=study.steps // 2, level=0.95)
    study["mse_average"] = study.mse_average * (1 + abs(study["step_size.D"] - 3))
    shares = (0 * study.mse_last + 0.95).expand_dims(interval=INTERVALS, contrast=[0, 1])
    shares = shares.transpose(..., "interval", "contrast").copy()
    worst = {"error": "harmonic(c=2)", "step_size.D": 5, "interval": "hulc", "contrast": 1}
    shares.loc[worst | {"steps": 200}] = 0.5
    shares.loc[worst | {"steps": 300}] = 0.002
    paths = study.bias_average.expand_dims(path=3, axis=-2)
    return study.assign(
        coverage=shares,
        coverage_se=0 * shares + 0.001,
        length=shares / 4,
        length_se=shares / 400,
        last=paths,
        average=paths,
        theorem1_bound=np.nan * study.theorem1_bound,
        recursive_bound=np.nan * study.recursive_bound,
        theorem1_note=study.theorem1_note.copy(data=np.full(study.p.shape, "it is learned")),
    )


STUDY = make_study()
