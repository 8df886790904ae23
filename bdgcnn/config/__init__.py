"""The config: its schema, and reading it from YAML."""

from bdgcnn.config.loading import dump_config, load_config, validate, with_settings, with_stress_of
from bdgcnn.config.schema import Config

__all__ = ["Config", "dump_config", "load_config", "validate", "with_settings", "with_stress_of"]
