"""Which of a model's versions are served."""

from collections.abc import Iterable

from workbench._triton.config import ModelConfig


def select_versions(config: ModelConfig, available: Iterable[int]) -> list[int]:
    """The versions that `version_policy` picks, ascending. With no policy that is the highest."""
    versions = sorted(set(available))
    policy = config.version_policy
    if not config.HasField("version_policy"):
        return versions[-1:]
    match policy.WhichOneof("policy_choice"):
        case "specific":
            return [version for version in versions if version in policy.specific.versions]
        case "latest":
            return versions[max(0, len(versions) - policy.latest.num_versions) :]
    return versions  # `all`, which is also how Triton reads an empty policy
