"""Train GPT-style models and measure what their attention heads cost."""

from pathlib import Path

# A wheel holds model/, data/ and conf/ inside this package; a checkout holds them beside it.
if not (Path(__file__).parent / "model").is_dir():
    __path__.append(str(Path(__file__).parent.parent))
