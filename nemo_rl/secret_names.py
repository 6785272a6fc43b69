"""This module judges from a name whether its value is a secret, or only tunes a library."""

import re
from functools import lru_cache

_SWITCHES = ("", "0", "1", "true", "false")
_NUMBER = re.compile(r"[-+]?\d+(\.\d*)?(e[-+]?\d+)?")
_LONG_NUMBER = re.compile(r"\d{8,}")

# The patterns below read a name as lower-case words with one space around each, so that
# `clientSecret`, `CLIENT_SECRET_2` and `client-secret` are alike.
_WORD = re.compile(r"[A-Z]{2,}s(?![a-z])|[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
# These words always mean a secret.
_CREDENTIAL = re.compile(
    r"(secret|password|passwd|passphrase|passcode|pwd|credential|authorization|cookie)s? "
    r"| (creds?|bearer|jwt|dsn|webhook|sshpass) "
    r"|(api|access|auth|private|secret|license|signing|encryption) ?(key|token)s? "
    r"| (hf|hub|github|gh|refresh|session) ?tokens? "
    r"| (db|pg|smtp|user|admin) ?(pass|pw) "
)
# These words may mean a secret, but also occur in settings such as `eos_token` and `input_key`.
# `_SETTING` lists the settings that we know.
_MAYBE_CREDENTIAL = re.compile(r"tokens? | (keys?|auth|pat|pass|pw) ")
_LAST_WORD = re.compile(r"(token| key| auth| pat| pass| pw) $")
_SETTING = re.compile(
    r" (bos|eos|pad|unk|sep|cls|mask|start|end|stop|special|added|image|video|audio|boi|eoi|eot"
    r"|think|per) tokens? | (new|max|min|num|mb|batch|batched|spec|speculative) tokens "
    r"| (input|output|prompt|answer|response|text|messages?|label|reward|sort|ignore) keys? "
    r"| (chat|chosen|rejected) keys? "
    r"| (forward|backward) pass | key value | token (level|dispatcher) "
    r"|(tokens?| keys?| auth| pass) (ids?|type|mode|method|level|name|index|length|len|limit"
    r"|budget|count|size|format|column|field|url|user|username) $"
)
# Even a setting's name, or a glued one such as `wandbkey`, holds a secret if the value has a long
# run of letters and digits.
_CREDENTIAL_PART = re.compile(r"key|token(?!i[sz]er)|auth|pass| pat | pw ")
_GENERATED = re.compile(r"(?=.*\d)(?=.*[A-Za-z])(?=.*[A-Za-z0-9]{12})[\w+=.-]{16,2000}")
# A name that ends like this says where a secret is, and does not hold it.
_LOCATION = re.compile(r" (path|file|dir|directory|sock) $")

_TUNING_VARIABLE = re.compile(
    # These prefixes belong to the numerical and communication libraries, and to Ray.
    r"(NCCL|GLOO|UCX|FI|NVSHMEM|CUDA|CUBLAS|CUBLASLT|CUDNN|NVTE|TORCH|PYTORCH|TORCHINDUCTOR"
    r"|TORCHDYNAMO|TRITON|TILELANG|FLA|FLASHINFER|FLASH_ATTENTION|VLLM|OMP|GOMP|KMP|MKL|OPENBLAS"
    r"|NUMEXPR|TOKENIZERS|TRANSFORMERS|HF_HUB|TQDM|RAY)_\w+"
    r"|NVIDIA_TF32_OVERRIDE|THP_MEM_ALLOC_ENABLE|RAYON_NUM_THREADS|HF_HOME"
    # The dynamic loader, the C library and Python read these as a process starts. They must stay in
    # this list, because a hidden variable may be set only after the process has started.
    r"|(LD|MALLOC|TCMALLOC|MIMALLOC|LC)_\w+|PYTHON[A-Z]+|GLIBC_TUNABLES|PATH|HOME|TMPDIR|LANG|TZ"
)


def is_secret(name: object, value: object) -> bool:
    """Say whether a key or an environment variable holds a secret, going mainly by its name.

    A value that `is_switch` accepts is never a secret, and nor is one whose name ends in a word
    such as `file` or `path`, as `token_file` does.

    Most numbers under a name such as `total_tokens` are counts. So a number is a secret in only two
    cases. Either `is_credential` says so, as for `password`, or the name ends in a word such as
    `token` or `key`, and the number is given as a string or has at least 8 digits.
    """
    if not isinstance(value, str | int | float) or is_switch(value):
        return False
    words = _words(str(name))
    if _LOCATION.search(words):
        return False
    if is_credential(name, value):
        return True
    if not _MAYBE_CREDENTIAL.search(_SETTING.sub(" ", words)):
        return False
    text = str(value)
    if not _NUMBER.fullmatch(text):
        return True
    is_quoted_or_long = isinstance(value, str) or _LONG_NUMBER.fullmatch(text)
    return bool(_LAST_WORD.search(words) and is_quoted_or_long)


def is_credential(name: object, value: object) -> bool:
    """Say whether a value's name, or its name and its form together, clearly mark a secret.

    Under a name such as `password` or `api_key`, any value counts, even an empty one. Under a name
    that may be an ordinary setting, such as `input_key`, the value must look like a generated key:
    a long run of letters and digits. A name that ends in a word such as `file` or `path` never
    counts.
    """
    words = _words(str(name))
    is_generated = _CREDENTIAL_PART.search(words) and _GENERATED.fullmatch(str(value))
    return bool(_CREDENTIAL.search(words) or is_generated) and not _LOCATION.search(words)


def is_switch(value: object) -> bool:
    """Say whether a value, as text, is empty, `0`, `1`, `true` or `false`, in any letter case."""
    return str(value).lower() in _SWITCHES


def is_tuning_variable(name: str) -> bool:
    """Say whether an environment variable is a known setting of a library or a process.

    Such a "tuning variable", for example `NCCL_DEBUG` or `PATH`, is normally safe to show. Ask
    `is_secret` as well: `VLLM_API_KEY` has the prefix of a tuning variable.
    """
    return bool(_TUNING_VARIABLE.fullmatch(name))


@lru_cache(maxsize=4096)  # Each write to the console checks every environment variable's name.
def _words(name: str) -> str:
    """Split a name into lower-case words, with one space around each."""
    return f" {' '.join(_WORD.findall(name)).lower()} "
