"""Copy this beside your model, put in your flags, and run pytest. It fails if an edit breaks the exact resume."""

from pathlib import Path

try:
    from samebits.utils.testing import assert_exact_resume
except ModuleNotFoundError:  # not installed, so this is a checkout
    from utils.testing import assert_exact_resume

MODEL = Path(__file__).with_name("gpt.py")


def test_my_model_resumes_exactly():
    assert_exact_resume(f"--model={MODEL}:GPT", "--model_args={layers: 1, width: 32, dropout: 0.1}", "--batch_size=4")
