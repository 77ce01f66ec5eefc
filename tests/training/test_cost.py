from actbench import api
from tests.small import ONE_ARM


def test_a_larger_model_costs_more_and_a_finished_profile_is_kept(small):
    overrides = (*ONE_ARM, "seeds=5", "models=mlp(width=24),mlp(width=200)", "profile.enabled=true")
    study = small.run(*overrides).study
    narrow, wide = (study.profile.costs[arm.cost_key] for arm in study.manifest.arms)
    for cost, arm in zip((narrow, wide), study.manifest.arms, strict=True):
        assert 0 < cost.step_seconds_low <= cost.step_seconds <= cost.step_seconds_high
        assert cost.peak_bytes > 3 * 4 * arm.params  # the weights and Adam's two moments
    assert wide.peak_bytes > narrow.peak_bytes
    assert small.run(*overrides).study.profile == study.profile


def test_profile_measures_a_study_that_ran_without_it(small):
    assert small.run(*ONE_ARM).study.profile is None
    api.profile(small.out)
    assert small.report()["arms"][0]["step_seconds"] > 0
