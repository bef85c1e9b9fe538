"""The real checkpoints that tests use, each at one revision."""

from functools import cache

from huggingface_hub import snapshot_download

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMOLLM_360M = "HuggingFaceTB/SmolLM2-360M-Instruct"
SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
DISTILGPT2 = "distilbert/distilgpt2"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
XLM_ROBERTA = "FacebookAI/xlm-roberta-base"
MS_MARCO = "cross-encoder/ms-marco-MiniLM-L6-v2"

REVISIONS = {
    SMOLLM: "12fd25f77366fa6b3b4b768ec3050bf629380bac",
    SMOLLM_360M: "a10cc1512eabd3dde888204e902eca88bddb4951",
    SMOLVLM: "d039ab0d4b9311b617e8ffec1d06c8464364aeb3",
    GRANITE: "0da7a48b0276d500ce5922fd2b33944091fc6c09",
    DISTILGPT2: "2290a62682d06624634c1f46a6ad5be0f47f38aa",
    MINILM: "1110a243fdf4706b3f48f1d95db1a4f5529b4d41",
    XLM_ROBERTA: "e73636d4f797dec63c3081bb6ed5c7b0bb3f2089",
    MS_MARCO: "233902d25c440f23af6f7d6e94d2946bac0bee0a",
}
SMOLLM_BY_NAME = [SMOLLM, "--revision", REVISIONS[SMOLLM]]  # for a command that fetches it itself


@cache
def pinned(name):
    """The folder of that checkpoint."""
    files = ["*.json", "*.txt", "*.model", "*.jinja", "model*.safetensors"]
    return snapshot_download(name, revision=REVISIONS[name], allow_patterns=files, ignore_patterns=["onnx/*"])
