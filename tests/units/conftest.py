from hypothesis import HealthCheck, settings

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)


def pytest_configure(config):
    examples = 10_000 if config.getoption("full") else 100
    settings.register_profile("chosen", settings.get_profile("seeded"), max_examples=examples)
    settings.load_profile("chosen")
